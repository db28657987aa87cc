# Sourced by run.sh and test.sh: makes .venv and installs the project into it.
root="$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)"
venv="$root/.venv"

# install [EXTRA]: does nothing when this pyproject.toml is already installed.
install() {
  local stamp="$venv/installed${1:+-$1}.toml"
  cmp -s "$root/pyproject.toml" "$stamp" && return
  echo "Installing into $venv. The first time, this takes a few minutes." >&2
  [ -x "$venv/bin/pip" ] || "${PYTHON:-python3}" -m venv "$venv"
  (cd "$root" && "$venv/bin/python" -m pip install --quiet --editable ".${1:+[$1]}") >&2
  cp "$root/pyproject.toml" "$stamp"
}
