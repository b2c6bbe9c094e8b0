name: Test

on:
  push:
    branches: [main]
  pull_request:
  workflow_call:

permissions:
  contents: read

env:
  RUSTUP_TOOLCHAIN: "1.95"

jobs:
  # The runner has a Docker engine, so testcontainers starts the shared brokers.
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
          fetch-depth: 0 # The upgrade test builds the last release.
      - run: rustup toolchain install "$RUSTUP_TOOLCHAIN" --profile minimal --component clippy,rustfmt
      - uses: Swatinem/rust-cache@v2
      - uses: actions/setup-go@v6
        with:
          go-version-file: examples/go/go.mod
          cache-dependency-path: examples/go/go.sum
      - uses: actions/setup-node@v5
        with:
          node-version: 20
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - uses: mamba-org/setup-micromamba@v2
        with:
          init-shell: none
      - run: .ci/run

  compose:
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    defaults:
      run:
        shell: bash
        working-directory: deploy
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - name: Get an answer through the image, on each broker
        run: |
          for broker in nats kafka rabbitmq; do
            docker compose --profile "$broker" up --build --wait
            docker compose exec -T sim relay-bridge sim say person Hello
            docker compose exec -T sim relay-bridge sim transcript person --wait 1 --timeout 90s | grep "You said: Hello"
            docker compose --profile "$broker" down --volumes
          done
      - if: failure()
        run: docker compose --profile '*' logs --tail 100

  advisories:
    runs-on: ubuntu-24.04
    timeout-minutes: 10
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - run: rustup toolchain install "$RUSTUP_TOOLCHAIN" --profile minimal
      - uses: mamba-org/setup-micromamba@v2
        with:
          init-shell: none
      - run: |
          "$(tests/install cargo-deny)/bin/cargo-deny" check advisories
