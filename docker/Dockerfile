# The daemon, and Python with the client. Build it from the checkout's root:
#
#   docker build -f docker/Dockerfile -t bufsrv .

FROM debian:12-slim AS build
# Empty means every supported GPU.
ARG CUDAARCHS=
RUN apt-get update -qq && apt-get install -qq --no-install-recommends ca-certificates python3-venv
COPY --from=mambaorg/micromamba:2 /bin/micromamba /usr/local/bin/micromamba
WORKDIR /src
COPY . .
RUN scripts/wheel /usr/bin/python3
RUN /usr/bin/python3 -m venv /opt/bufsrv && /opt/bufsrv/bin/pip install --no-cache-dir dist/*.whl numpy

FROM debian:12-slim
RUN apt-get update -qq && apt-get install -qq --no-install-recommends python3 \
 && rm -rf /var/lib/apt/lists/* \
 && useradd --uid 10001 --user-group --no-create-home bufsrv \
 && install -d -o bufsrv -g bufsrv -m 700 /run/bufsrv
COPY --from=build /opt/bufsrv /opt/bufsrv
COPY docker/clients.py /opt/bufsrv/clients.py
ENV PATH=/opt/bufsrv/bin:/usr/bin:/bin BUFSRV_ADDRESS=/run/bufsrv
# The driver comes from the host, through the NVIDIA Container Toolkit.
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility
USER 10001:10001
HEALTHCHECK --interval=10s --timeout=5s CMD ["bufsrv", "stat"]
CMD ["bufsrv", "serve"]
