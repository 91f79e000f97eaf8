# One image for every role. From the repository's root:
#   docker build -f deploy/Dockerfile -t micefleet:0.2.0 .
# BASE is any Debian image with Python 3.15 and its venv module.
ARG BASE=python:3.15.1-slim-trixie

FROM ${BASE} AS build
ENV PATH=/opt/micefleet/bin:$PATH PIP_NO_CACHE_DIR=1
RUN python3 -m venv /opt/micefleet
COPY . /source
RUN pip install --constraint /source/deploy/constraints.txt "/source[excel,stats-files,delta,iceberg,postgres,forest]"
# The demo compiles the numba kernels, so that pods need not.
RUN cd /tmp && NUMBA_CACHE_DIR=/opt/micefleet/kernels micefleet demo && chmod -R a+rX /opt/micefleet/kernels

FROM ${BASE}
# tini reaps the processes of dead workers and flow runs; LightGBM needs libgomp.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends libgomp1 tini \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 10001 --user-group --home-dir /tmp --no-create-home --no-log-init micefleet \
    && install --directory --owner micefleet --group micefleet /var/lib/prefect
COPY --from=build /opt/micefleet /opt/micefleet
COPY deploy/entrypoint.sh /opt/micefleet/entrypoint.sh
ENV PATH=/opt/micefleet/bin:$PATH HOME=/tmp NUMBA_CACHE_DIR=/tmp/kernels PYTHONUNBUFFERED=1
USER 10001:10001
WORKDIR /tmp
ENTRYPOINT ["tini", "--", "sh", "/opt/micefleet/entrypoint.sh"]
CMD ["micefleet", "--help"]
