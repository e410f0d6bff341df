ARG BASE=docker.io/library/debian:trixie-slim

FROM ${BASE} AS system
RUN apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends \
        python3 lvm2 cryptsetup-bin mount thin-provisioning-tools kmod e2fsprogs xfsprogs btrfs-progs \
    && rm -rf /var/lib/apt/lists/*

FROM system AS build
RUN apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends python3-venv
COPY . /source
RUN python3 -m venv /opt/headroom \
    && /opt/headroom/bin/pip install --no-cache-dir /source \
    && /opt/headroom/bin/pip uninstall --yes pip setuptools

FROM system
COPY --from=build /opt/headroom /opt/headroom
ENV PATH=/opt/headroom/bin:/usr/sbin:/usr/bin:/sbin:/bin
ENTRYPOINT ["headroom"]
