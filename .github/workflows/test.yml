name: Test and build

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    strategy:
      fail-fast: false
      matrix:
        include:
          - { os: ubuntu-latest, command: .ci/run }
          - { os: macos-latest, command: python tests/run.py }
          - { os: windows-latest, command: python tests/run.py }
    runs-on: ${{ matrix.os }}
    timeout-minutes: 120
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - uses: dtolnay/rust-toolchain@1.95.0
        with:
          components: clippy, rustfmt
      - uses: Swatinem/rust-cache@v2
      - run: ${{ matrix.command }}

  wheel:
    strategy:
      fail-fast: false
      matrix:
        include:
          # The wheel needs as new a glibc as the one that it is built on.
          - { os: ubuntu-latest, container: quay.io/pypa/manylinux_2_28_x86_64, python: python3.10 }
          - { os: macos-latest, python: python3 }
          - { os: windows-latest, python: python }
    runs-on: ${{ matrix.os }}
    container: ${{ matrix.container }}
    steps:
      - uses: actions/checkout@v4
      - uses: dtolnay/rust-toolchain@1.95.0
      - run: ${{ matrix.python }} -m pip wheel --no-deps --wheel-dir dist .
      - name: Run the installed command outside the checkout
        shell: bash
        run: |
          ${{ matrix.python }} -m pip install --target "$RUNNER_TEMP/installed" --no-index --find-links dist gradtape
          cd "$RUNNER_TEMP/installed" && ${{ matrix.python }} -m gradtape demo
      - uses: actions/upload-artifact@v4
        with:
          name: wheel-${{ matrix.os }}
          path: dist
