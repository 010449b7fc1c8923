name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  # One run at a time writes the results branch. A pull request only needs its latest run.
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}

env:
  # asv files results by machine, and every runner has a new host name.
  MACHINE: github-ubuntu

jobs:
  test:
    runs-on: ubuntu-latest
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0 # pip clones this checkout
      - uses: actions/setup-python@v5
        with:
          python-version: "3.15"
      - uses: actions/setup-python@v5
        with:
          python-version-file: .python-version
      - run: .ci/run

  # Set the repository variable GPU_RUNNER to the label of a runner with an NVIDIA GPU. Pull requests
  # from forks are left out, as they would run their own code on that machine.
  cuda:
    if: >-
      vars.GPU_RUNNER != '' &&
      (github.event_name == 'push' || github.event.pull_request.head.repo.full_name == github.repository)
    runs-on: ${{ vars.GPU_RUNNER }}
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version-file: .python-version
      - run: python -m pip install ".[cuda,test]" torch==2.13.0
      - run: .ci/gpu

  compare:
    if: github.event_name == 'pull_request'
    runs-on: ubuntu-latest
    timeout-minutes: 120
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0
      - uses: ./.github/actions/setup-asv
      # HEAD is the pull request merged into its base, so its first parent is that base. The
      # factor is wide and the rounds alternate because shared runners are noisy.
      - name: Compare the change with its base
        run: >-
          asv continuous --machine "$MACHINE" --factor 1.5 --interleave-rounds --show-stderr
          HEAD^1 HEAD
      - name: Summarise
        if: ${{ !cancelled() }}
        run: asv compare --machine "$MACHINE" --factor 1.5 --split HEAD^1 HEAD >>"$GITHUB_STEP_SUMMARY"

  record:
    if: github.event_name == 'push'
    needs: test
    runs-on: ubuntu-latest
    timeout-minutes: 120
    permissions:
      contents: write
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0
      - uses: ./.github/actions/setup-asv
      - name: Fetch the earlier results
        run: |
          if git show-ref --quiet --verify refs/remotes/origin/asv-results; then
            git worktree add -B asv-results .asv/results origin/asv-results
          else
            git worktree add --detach .asv/results
            git -C .asv/results switch --orphan asv-results
          fi
      - name: Benchmark this commit
        id: benchmark
        run: asv run --machine "$MACHINE" --show-stderr 'HEAD^!'
      # One broken benchmark fails the job, but the others' results are still worth keeping.
      - name: Keep the results
        if: ${{ !cancelled() && steps.benchmark.outcome != 'skipped' }}
        working-directory: .asv/results
        run: |
          git config user.name "github-actions[bot]"
          git config user.email "41898282+github-actions[bot]@users.noreply.github.com"
          git add --all
          git diff --cached --quiet || git commit --message "Record $GITHUB_SHA"
          git push origin asv-results
      - run: asv publish
      - uses: actions/upload-pages-artifact@v3
        with:
          path: .asv/html

  # Needs the repository's Pages source set to "GitHub Actions".
  publish:
    needs: record
    runs-on: ubuntu-latest
    permissions:
      id-token: write
      pages: write
    environment:
      name: github-pages
      url: ${{ steps.deploy.outputs.page_url }}
    steps:
      - id: deploy
        uses: actions/deploy-pages@v4
