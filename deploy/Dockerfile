# From the repository's root: docker build -f deploy/Dockerfile -t headrace .
FROM python:3.12-slim-bookworm AS base

FROM base AS build
# Debian drops old versions from its archive, so a pinned one would soon break the build.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install --yes --no-install-recommends g++ \
    && rm -rf /var/lib/apt/lists/*
WORKDIR /source
COPY CMakeLists.txt LICENSE README.md pyproject.toml ./
COPY cmake cmake
COPY csrc csrc
COPY src src
# Such as "otel".
ARG EXTRAS=""
RUN python -m venv /opt/headrace \
    && /opt/headrace/bin/pip install --no-cache-dir ".${EXTRAS:+[$EXTRAS]}"

FROM base
RUN useradd --uid 10001 --user-group --no-create-home --home-dir /var/cache/headrace headrace \
    && install --directory --owner headrace --group headrace /var/cache/headrace
COPY --from=build /opt/headrace /opt/headrace
ENV PATH=/opt/headrace/bin:$PATH \
    HF_HOME=/var/cache/headrace
USER 10001
EXPOSE 8000
# It listens on every interface, so it does not start without a file of keys.
ENTRYPOINT ["headrace", "serve", "--host", "0.0.0.0", "--tenants", "/etc/headrace/tenants.yaml"]
