name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - run: scripts/lint
      - run: scripts/test

  deployments:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v5
      - if: github.event_name == 'pull_request'
        uses: actions/checkout@v5
        with:
          ref: ${{ github.base_ref }}
          path: base
      - id: base
        if: github.event_name == 'pull_request'
        uses: ./
        continue-on-error: true
        with:
          file: base/ggplan.toml
      - uses: ./
        with:
          baseline: ${{ steps.base.outputs.report }}
