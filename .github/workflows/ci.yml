name: CI

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}

jobs:
  cpu:
    name: ${{ matrix.env }} (${{ matrix.python }})
    runs-on: ubuntu-latest
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        python: ["3.11", "3.12", "3.13"]
        env: [tests, local, tp, moe, swarm, ipu, onnx, jax]
        include:
          - { python: "3.11", env: lint, single: true }
          - { python: "3.11", env: package, single: true }
          - { python: "3.11", env: lowest, single: true }
          - { python: "3.11", env: lowest-extras, single: true }
          - { python: "3.11", env: timm, single: true }
          - { python: "3.11", env: petals, single: true }
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        if: matrix.env == 'tests'
        id: python38
        with:
          python-version: "3.8"
          update-environment: false
      - uses: actions/setup-python@v6
        with:
          python-version: ${{ matrix.python }}
      - run: pip install tox
      - name: Install what the tests need beside Python packages
        if: matrix.env == 'tests'
        env:
          PYTHON38: ${{ steps.python38.outputs.python-path }}
        run: |
          "$PYTHON38" -m pip install numpy
          echo "PARITY_PYTHON38=$PYTHON38" >> "$GITHUB_ENV"
          "$CONDA/bin/conda" create -y -q -p "$RUNNER_TEMP/llama" --override-channels -c conda-forge 'llama.cpp=*=cpu*'
          echo "PARITY_LLAMA_CPP=$RUNNER_TEMP/llama" >> "$GITHUB_ENV"
          pip install -c constraints.txt playwright
          playwright install --with-deps chromium
      - name: Run tox
        env:
          NAME: ${{ matrix.env }}
          PYTHON: ${{ matrix.python }}
          SINGLE: ${{ matrix.single }}
        run: |
          if [ -z "$SINGLE" ]; then NAME="py${PYTHON/./}-$NAME"; fi
          tox run -e "$NAME" --skip-missing-interpreters false
      - uses: actions/upload-artifact@v5
        if: ${{ !cancelled() }}
        with:
          name: job-${{ matrix.env }}-${{ matrix.python }}
          path: reports

  # The repository variable PARITY_HARDWARE lists the environments that have a runner, as in ["cuda", "ipu-hw"].
  # Each is also the label of its runner. Code from a fork never runs there.
  hardware:
    name: ${{ matrix.env }}
    if: vars.PARITY_HARDWARE != '' && !github.event.pull_request.head.repo.fork
    runs-on: [self-hosted, linux, "${{ matrix.env }}"]
    timeout-minutes: 120
    strategy:
      fail-fast: false
      matrix:
        env: ${{ fromJSON(vars.PARITY_HARDWARE || '["cuda", "ipu-hw"]') }}
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - run: pip install tox
      - run: tox run -e "$NAME"
        env:
          NAME: ${{ matrix.env }}
      - uses: actions/upload-artifact@v5
        if: ${{ !cancelled() }}
        with:
          name: job-${{ matrix.env }}
          path: reports

  report:
    needs: [cpu, hardware]
    if: ${{ !cancelled() }}
    runs-on: ubuntu-latest
    timeout-minutes: 10
    permissions:
      contents: read
      actions: read
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - run: pip install --no-deps . jinja2 markupsafe
      - uses: actions/download-artifact@v6
        with:
          pattern: job-*
          merge-multiple: true
          path: jobs
      - name: Fetch the main branch's latest report, if there is one
        continue-on-error: true
        env:
          GH_TOKEN: ${{ github.token }}
        run: |
          run=$(gh run list --workflow ci.yml --branch main --event push --status success --limit 1 \
            --json databaseId --jq '.[0].databaseId')
          gh run download "$run" --name parity-report --dir baseline
      - name: Say so if a job failed, since it may have left no report
        if: contains(needs.*.result, 'failure') || contains(needs.*.result, 'cancelled')
        run: echo "**A job failed or timed out. If it wrote no report, its results are missing below.**" >> "$GITHUB_STEP_SUMMARY"
      - name: Merge the reports
        run: |
          baseline=()
          if [ -f baseline/report.json ]; then baseline=(--baseline baseline); fi
          parity report jobs/*/report.json "${baseline[@]}" --markdown >> "$GITHUB_STEP_SUMMARY"
      - uses: actions/upload-artifact@v5
        with:
          name: parity-report
          path: parity-report
