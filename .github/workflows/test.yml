name: test
on: [push, pull_request]
permissions:
  contents: read
env:
  CI: ""  # The tests that need root or Debian's packages skip here; .ci/run requires them.
jobs:
  test:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v6
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - run: make lint
      - run: make test ARGS=--slow

  # Every launch imports torch again on a Mac, so the whole suite would take hours.
  macos:
    runs-on: macos-latest
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v6
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - run: make run
      - run: make test ARGS="tests/launching tests/test_world.py"
