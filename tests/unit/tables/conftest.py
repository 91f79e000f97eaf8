import pytest


@pytest.fixture
def catalog(tmp_path, monkeypatch):
    """The Iceberg catalog `lake`, with a namespace `db`."""
    from pyiceberg import catalog

    monkeypatch.setenv("PYICEBERG_CATALOG__LAKE__URI", f"sqlite:///{tmp_path}/catalog.db")
    monkeypatch.setenv("PYICEBERG_CATALOG__LAKE__WAREHOUSE", f"file://{tmp_path}")
    monkeypatch.setattr(catalog, "_ENV_CONFIG", catalog.Config())
    with catalog.load_catalog("lake") as lake:
        lake.create_namespace("db")
        yield lake
