#!/bin/sh
# Prints a Python that this project supports: $PYTHON if that is set, or else the first that it finds.
range=$(sed -n 's/^requires-python = ">=3\.\([0-9]*\),<3\.\([0-9]*\)"$/\1 \2/p' "$(dirname "$0")/../pyproject.toml")
oldest=${range% *}
newest=$((${range#* } - 1))

# MLX has no build for an Intel Python on a Mac, and Debian ships ensurepip apart.
is_supported() {
  "$1" -c "
import ensurepip, platform, sys
is_native = sys.platform != 'darwin' or platform.machine() == 'arm64'
sys.exit(not (is_native and (3, $oldest) <= sys.version_info[:2] <= (3, $newest)))" 2>/dev/null
}

if [ -n "$PYTHON" ]; then
  is_supported "$PYTHON" && echo "$PYTHON" && exit
  echo "PYTHON=$PYTHON cannot be used." >&2
else
  for candidate in python3 $(seq -f 'python3.%g' "$newest" -1 "$oldest"); do
    is_supported "$candidate" && echo "$candidate" && exit
  done
fi
cat >&2 <<END
mlxbridge needs Python 3.$oldest to 3.$newest with its venv module, and on a Mac one built for Apple silicon. To get one:
  on a Mac:            brew install python@3.$newest
  on Debian or Ubuntu: apt install python3-venv
  anywhere:            uv python install 3.$newest
To name one that is not on the PATH, run make with PYTHON=/path/to/python.
END
exit 1
