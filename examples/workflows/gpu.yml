# Gradient checks on your own GPU runner. Copy this to .github/workflows/,
# and put the name of your package in place of my_package.
# It passes actionlint, but has not been run on GitHub or on a GPU.
#
# Set two repository variables:
#   JGRADCHECK_SOURCE  what pip should install jgradcheck from: a git URL (git+https://...)
#                      or a path in your repository
#   GPU_RUNNER         the label of the runner
name: Gradients (GPU)

# No pull_request trigger: it would let a fork run its code on your machine.
on:
  push:
    branches: [main]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  gradients:
    runs-on: ${{ vars.GPU_RUNNER }}
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - name: Install
        env:
          JGRADCHECK_SOURCE: ${{ vars.JGRADCHECK_SOURCE }}
        # A new environment, since this runner keeps what earlier jobs installed.
        run: |
          python -m venv "$RUNNER_TEMP/venv"
          echo "$RUNNER_TEMP/venv/bin" >> "$GITHUB_PATH"
          "$RUNNER_TEMP/venv/bin/pip" install "jax[cuda12]" pytest "${JGRADCHECK_SOURCE:?}" .
      - name: Test
        # One process, since each JAX process reserves most of the GPU's memory.
        run: >-
          python -m pytest --gradcheck-backend=gpu
          --gradcheck-watch=my_package --gradcheck-report=gradients.html
      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }}
        with:
          name: gradients-gpu
          path: gradients.html
