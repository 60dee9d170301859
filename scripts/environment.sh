# Sourced by the other scripts. Sets PYTHON to an interpreter that has everything, building .venv
# on first use. If PYTHON is already set, that interpreter is used as it is and nothing is installed.
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
if [ -z "${PYTHON:-}" ]; then
  PYTHON=$root/.venv/bin/python
  if ! cmp -s "$root/pyproject.toml" "$root/.venv/installed.toml"; then
    echo "Setting up $root/.venv (5 GB, a few minutes)" >&2
    python3 -m venv "$root/.venv"
    packages=(--quiet torch==2.11.0 triton==3.6.0 --editable "$root[dev]")
    # uv is several times quicker, but does not know pip's settings, such as a mirror.
    { command -v uv >/dev/null && uv pip install --python "$PYTHON" "${packages[@]}"; } >&2 ||
      "$PYTHON" -m pip install "${packages[@]}" >&2
    cp "$root/pyproject.toml" "$root/.venv/installed.toml"
  fi
fi
export PYTHONPATH=$root/src${PYTHONPATH:+:$PYTHONPATH}
