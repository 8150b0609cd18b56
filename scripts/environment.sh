# Sourced by the scripts beside it: enters the checkout, and makes and activates .venv.
#
#   PYTHON  the interpreter that makes .venv (default: python3)
#   TORCH   the torch release to install (default: the one in .venv, or 2.13.0 if there is none)
cd "$(dirname "${BASH_SOURCE[0]}")/.."

# Importing torch takes several times longer without bytecode.
unset PYTHONDONTWRITEBYTECODE

[ -x .venv/bin/python ] || "${PYTHON:-python3}" -m venv .venv
export PATH="$PWD/.venv/bin:$PATH"
install() { python -m pip install --quiet --disable-pip-version-check --no-compile "$@"; }

# First and by its version, or the project's open range would fetch the newest build, of several GB.
if [ -n "${TORCH:-}" ] || ! python -c "import importlib.util as u; exit(not u.find_spec('torch'))"; then
    echo "Installing torch ${TORCH:-2.13.0} into .venv" >&2
    install "torch==${TORCH:-2.13.0}"
fi

# Installs whynan with the extra named by $1, if any, unless this pyproject.toml's is there already.
install_whynan() {
    local installed=".venv/installed-${1:-base}.toml"
    if ! cmp -s pyproject.toml "$installed"; then
        echo "Installing whynan${1:+[$1]} into .venv" >&2
        install --editable ".${1:+[$1]}"
        cp pyproject.toml "$installed"
    fi
}
