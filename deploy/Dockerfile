# Build it at the top of the repository: docker build --file deploy/Dockerfile --tag aenv:0.2.0 .
FROM node:24.16.0-bookworm-slim AS package
WORKDIR /source
COPY . .
RUN npm pack --pack-destination /tmp

FROM node:24.16.0-bookworm-slim
# What set-up would otherwise install in every new container. The rest of set-up needs privileges that a build lacks,
# so a worker does it at its first start, into /var/cache/aenv.
RUN apt-get update \
  && apt-get install --yes --no-install-recommends \
    ca-certificates curl e2fsprogs gcc iproute2 kmod libc6-dev libext2fs-dev mmdebstrap mount nftables pkg-config \
    qemu-system-x86 tini util-linux xz-utils zstd \
  && rm -rf /var/lib/apt/lists/*
COPY --from=package /tmp/aenv-*.tgz /tmp/aenv.tgz
RUN npm install --global /tmp/aenv.tgz && npm cache clean --force && rm /tmp/aenv.tgz
EXPOSE 8000 8001
# VMMs are not the worker's children, so something has to reap them.
ENTRYPOINT ["tini", "--", "aenv"]
CMD ["worker"]
