# Sourced by the other scripts. `use_venv EXTRA` makes .venv, installs tritok[EXTRA] in it, and puts it on PATH.
# shellcheck shell=bash
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)

find_python() {
  for candidate in ${PYTHON:-python3 python3.12 python3.11 python3.10}; do
    if "$candidate" -c 'import sys; sys.exit(not (3, 10) <= sys.version_info[:2] <= (3, 12))' 2>/dev/null; then
      echo "$candidate"
      return
    fi
  done
  echo "tritok: error: Triton's wheel needs Python 3.10 to 3.12. Install one, or name it in PYTHON." >&2
  return 1
}

use_venv() {
  local venv=$root/.venv python wanted
  if [ ! -x "$venv/bin/pip" ]; then
    python=$(find_python) || exit 1
    echo "tritok: Creating .venv." >&2
    "$python" -m venv "$venv"
  fi
  wanted=$(cat "$root/pyproject.toml" "$root/constraints.txt" <(echo "$root") | cksum)
  if [ "$(cat "$venv/.installed-$1" 2>/dev/null)" != "$wanted" ]; then
    echo "tritok: Installing tritok[$1]. The first time takes a few minutes." >&2
    "$venv/bin/python" -m pip install --quiet -c "$root/constraints.txt" -e "${root}[$1]" >&2
    echo "$wanted" >"$venv/.installed-$1"
  fi
  export PATH=$venv/bin:$PATH
}
