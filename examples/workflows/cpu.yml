# Gradient checks on a hosted CPU runner. Copy this to .github/workflows/,
# and put the name of your package in place of my_package.
# It passes actionlint, but has not been run on GitHub.
#
# Set the repository variable JGRADCHECK_SOURCE to what pip should install jgradcheck from:
# a git URL (git+https://...) or a path in your repository.
name: Gradients (CPU)

on:
  pull_request:
  push:
    branches: [main]

permissions:
  contents: read

jobs:
  gradients:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - name: Install
        env:
          JGRADCHECK_SOURCE: ${{ vars.JGRADCHECK_SOURCE }}
        run: python -m pip install pytest pytest-xdist "${JGRADCHECK_SOURCE:?}" .
      - name: Test
        run: >-
          python -m pytest -n auto --gradcheck-backend=cpu
          --gradcheck-watch=my_package --gradcheck-report=gradients.html
      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }}
        with:
          name: gradients-cpu
          path: gradients.html
