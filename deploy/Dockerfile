# From the repository's root: docker build -f deploy/Dockerfile -t relay-bridge:0.1.0 .

FROM docker.io/library/rust:1.95-slim-trixie AS build
RUN apt-get update \
 && apt-get install -y --no-install-recommends build-essential libssl-dev pkg-config zlib1g-dev \
 && rm -rf /var/lib/apt/lists/*
WORKDIR /source
COPY . .
# The caches keep downloaded and compiled dependencies between builds. Cargo goes by file times,
# which a cache shared between checkouts makes unreliable, so the crate itself is always rebuilt.
RUN --mount=type=cache,target=/usr/local/cargo/registry,sharing=locked \
    --mount=type=cache,target=/source/target,sharing=locked \
    touch src/lib.rs src/main.rs \
 && cargo build --release --locked --bin relay-bridge \
 && cp target/release/relay-bridge /relay-bridge

# This base has glibc, libgcc, OpenSSL, zlib and CA certificates, and no shell. Debian 12's lacks zlib.
FROM gcr.io/distroless/cc-debian13:nonroot
COPY --from=build /relay-bridge /usr/local/bin/relay-bridge
# A numeric user, so that Kubernetes can verify runAsNonRoot.
USER 65532:65532
ENV RELAY_BRIDGE_ADMIN__LISTEN=0.0.0.0:9464
EXPOSE 8080 9464
ENTRYPOINT ["relay-bridge"]
CMD ["run"]
