# What .ci/run has no time for. It runs each week, and can be started by hand. It has never run on
# GitHub, though each of its commands has run elsewhere.
name: weekly

on:
  schedule:
    - cron: "17 3 * * 0"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  check:
    name: ${{ matrix.make }}
    runs-on: ubuntu-24.04
    timeout-minutes: 120
    strategy:
      fail-fast: false
      matrix:
        include:
          - {make: test-clusters, python: "3.11"}
          - {make: test-vllm, python: "3.11"}
          - {make: test-torch TORCH=2.11, python: "3.12"}
          - {make: test-torch TORCH=latest, python: "3.13"}
          - {make: soak, python: "3.11"}
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - name: Make room for torch's CUDA builds
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet
      # Network namespaces need root. With that variable, their tests fail rather than skip.
      - run: sudo env PATH="$PATH" MESHSTORE_REQUIRE_NETNS=1 make ${{ matrix.make }}
