#!/usr/bin/env bash
# Set up whatever the tests need, then run them. Arguments go to pytest.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

# The HTML report is tested in a real browser.
if ! command -v chromium >/dev/null; then
    if ! command -v apt-get >/dev/null; then
        echo "The tests need Chromium: install it, and put it on PATH as 'chromium'." >&2
        exit 1
    fi
    as_root() { if [ "$(id -u)" = 0 ]; then "$@"; else sudo "$@"; fi; }
    as_root apt-get update -qq
    as_root env DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends chromium >/dev/null
fi

# The copy of pyproject.toml records what the environment was last brought up to date with.
if ! cmp -s pyproject.toml .venv-test/pyproject.toml; then
    echo "Installing the test environment in .venv-test; this takes a few minutes." >&2
    python3 -m venv .venv-test
    .venv-test/bin/pip install --quiet --editable '.[test,lint]'
    cp pyproject.toml .venv-test/
fi

export PATH="$PWD/.venv-test/bin:$PATH"
exec pytest --numprocesses auto --maxprocesses 4 --dist loadfile "$@"
