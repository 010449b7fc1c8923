name: Set up asv
description: Install asv and describe the runner to it under the name in $MACHINE.

runs:
  using: composite
  steps:
    - uses: actions/setup-python@v5
      with:
        python-version-file: .python-version
    - shell: bash
      run: |
        python -m pip install "asv>=0.6.6"
        # asv.conf.json names this branch, and a pull request's checkout has no local branches.
        git show-ref --quiet --verify refs/heads/main || git branch main origin/main
        asv machine --yes --machine "$MACHINE" --os "$(uname -s)" --arch "$(uname -m)" \
          --cpu "shared runner" --num_cpu "$(nproc)" --ram "$(free --giga | awk '/Mem/ {print $2}')GB"
