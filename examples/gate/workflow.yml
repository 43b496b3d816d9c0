name: Masks
on: pull_request
jobs:
  masks:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v4
      - run: pipx run nox -s masks
        env:
          MASKSPEC: ${{ vars.MASKSPEC }}
