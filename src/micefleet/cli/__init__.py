"""The `micefleet` command. Each command imports what it needs only when it is chosen."""

import gc
import logging
import os
import signal
import sys
import warnings
from collections.abc import Sequence
from importlib import import_module
from types import ModuleType

from micefleet import logs
from micefleet.cli.arguments import build_parser
from micefleet.errors import InputError, QualityError

# Work is split over chains and blocks. Pools of BLAS threads would only cost start-up time.
_THREAD_VARIABLES = ("OPENBLAS_NUM_THREADS", "OMP_NUM_THREADS", "MKL_NUM_THREADS", "VECLIB_MAXIMUM_THREADS")
log = logging.getLogger("micefleet")


def main(arguments: Sequence[str] | None = None) -> int:
    """Exit codes: 0 done, 2 bad input or settings, 3 a quality check failed, 1 anything else."""
    for name in _THREAD_VARIABLES:
        os.environ.setdefault(name, "1")
    logs.configure()
    on_termination = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        options = build_parser().parse_args(arguments)
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: log.warning("%s", message)
            getattr(_load(options.module), options.command)(options)
        sys.stdout.flush()
    except BrokenPipeError:
        # The reader has seen enough. Without this, Python complains again when it flushes on exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except KeyboardInterrupt:
        return _fail("Stopped; run the same command again to resume.", 1)
    except (*logs.EXPLAINED, OSError) as error:
        return _fail(
            str(error), 2 if isinstance(error, InputError) else 3 if isinstance(error, QualityError) else 1
        )
    except Exception:
        log.exception("micefleet met an unexpected fault")
        return 1
    finally:
        signal.signal(signal.SIGTERM, on_termination)
    return 0


def _load(module: str) -> ModuleType:
    """Imports make no garbage, and searching them for it would take a tenth of a short command's time."""
    gc.disable()
    try:
        return import_module(f"micefleet.cli.{module}")
    finally:
        gc.freeze()
        gc.enable()


def _fail(message: str, code: int) -> int:
    if logs.as_json():
        log.error("%s", message)
    else:
        print(f"micefleet: {logs.printable(message)}", file=sys.stderr)
    return code
