# shellcheck shell=bash
# Installs what is missing, and builds. Sourced by ./run and the test scripts, which set $root.
# DEEPNORM_PACKAGES=apt or conda chooses where packages come from, and DEEPNORM_TORCH a version.

build_dir=${DEEPNORM_BUILD_DIR:-${root:?}/build}
conda_prefix=$build_dir/conda
python_env=$build_dir/python-env
apt_libraries=(g++ cmake ninja-build libeigen3-dev libcli11-dev nlohmann-json3-dev libhwy-dev
  libfmt-dev libyaml-cpp-dev libtomlplusplus-dev catch2)
conda_libraries=(cxx-compiler cmake ninja eigen cli11 nlohmann_json libhwy fmt yaml-cpp
  tomlplusplus catch2)
if [[ -d $conda_prefix/conda-meta ]]; then PATH=$conda_prefix/bin:$PATH; fi

say() { echo "deepnorm: $*" >&2; }

apt_install() {
  local as_root=() missing=() package
  [[ ${DEEPNORM_PACKAGES-} != conda && ! -d $conda_prefix/conda-meta ]] || return 1
  command -v apt-get >/dev/null || return 1
  for package; do
    [[ $(dpkg-query -W -f '${db:Status-Status}' "$package" 2>/dev/null) == installed ]] ||
      missing+=("$package")
  done
  ((${#missing[@]} > 0)) || return 0
  if ((EUID != 0)); then
    sudo -n true 2>/dev/null || return 1
    as_root=(sudo -n)
  fi
  say "installing ${missing[*]} with apt"
  "${as_root[@]}" apt-get update -qq >&2 || true
  "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive \
    apt-get install -y -qq --no-install-recommends "${missing[@]}" </dev/null >&2
}

# conda_into PREFIX PACKAGE...
conda_into() {
  local tool verb=create
  [[ ${DEEPNORM_PACKAGES-} != apt ]] || return 1
  if [[ -d $1/conda-meta ]]; then verb=install; fi
  for tool in micromamba mamba conda; do
    command -v "$tool" >/dev/null || continue
    say "installing ${*:2} from conda-forge, inside the build folder"
    "$tool" "$verb" -y -q -p "$1" --override-channels -c conda-forge "${@:2}" </dev/null >&2
    return
  done
  return 1
}

conda_install() { conda_into "$conda_prefix" "$@" && PATH=$conda_prefix/bin:$PATH; }

# install_packages "DEBIAN PACKAGES" "CONDA-FORGE PACKAGES"
install_packages() {
  # shellcheck disable=SC2086  # Each argument is a list.
  apt_install $1 || conda_install $2 || {
    say "some packages are missing, and cannot be installed from here. Run one of these first:"
    echo "  sudo apt-get install $1" >&2
    echo "  conda install -c conda-forge $2" >&2
    return 1
  }
}

configure() {
  local options=()
  command -v cmake >/dev/null || return 1
  if command -v ninja >/dev/null; then options+=(-G Ninja); fi
  if [[ -d $conda_prefix/conda-meta ]]; then
    # The system's nvcc may not know conda-forge's newer compiler.
    options+=("-DCMAKE_PREFIX_PATH=$conda_prefix" "-DCMAKE_CXX_COMPILER=$conda_prefix/bin/c++"
      -DDEEPNORM_CUDA=OFF)
  fi
  rm -rf "$build_dir/CMakeCache.txt" "$build_dir/CMakeFiles"
  # shellcheck disable=SC2086  # It is a list.
  cmake -S "$root" -B "$build_dir" "${options[@]}" ${DEEPNORM_CMAKE_OPTIONS-} >"$build_log" 2>&1
}

give_up() {
  tail -n 30 "$build_log" >&2
  say "$1 The whole log is in $build_log."
  exit 2
}

# build TARGET...
build() {
  mkdir -p "$build_dir"
  build_log=$build_dir/build.log
  {
    # Shards may start side by side, and only one may build.
    if command -v flock >/dev/null; then flock 9; fi
    if [[ ! -f $build_dir/build.ninja && ! -f $build_dir/Makefile ]]; then
      if [[ ${DEEPNORM_PACKAGES-} == conda ]] || ! configure; then
        install_packages "${apt_libraries[*]}" "${conda_libraries[*]}" || exit 2
        # An older distribution's packages can be too old, where conda-forge's are not.
        configure || { conda_install "${conda_libraries[@]}" && configure; } ||
          give_up "CMake could not configure the build."
      fi
    fi
    [[ -x $build_dir/bin/${*: -1} ]] || say "building; the first time takes a few minutes"
    cmake --build "$build_dir" --parallel "$(nproc)" --target "$@" >"$build_log" 2>&1 ||
      give_up "The build failed."
  } 9>"$build_dir/.lock"
}

# Makes $python_env, with what the Python package's tests and linters need. PyPI's torch for Linux
# brings gigabytes of CUDA, so conda-forge's comes first. DEEPNORM_TORCH=newest is PyPI's newest.
need_python() {
  local version=${DEEPNORM_TORCH-} from_pypi=(nanobind pytest jsonschema optax ruff==0.16.9 mypy==1.20.0)
  [[ ! -f $python_env/ready ]] || return 0
  rm -rf "$python_env"
  # The tests import a small part of these packages, and Python compiles that when they do.
  local -x MAMBA_COMPILE_PYC=false
  if [[ $version == newest ]] || ! conda_into "$python_env" python=3.12 pip \
    "pytorch-cpu${version:+=$version}" transformers=5.17 accelerate; then
    say "installing torch from PyPI, inside the build folder; it takes several gigabytes"
    rm -rf "$python_env"
    apt_install python3-venv python3-dev || true
    python3 -m venv "$python_env"
    version=${version#newest}
    from_pypi+=("torch${version:+==$version.*}" 'transformers==5.17.*' accelerate)
  fi
  "$python_env/bin/python" -m pip install -q --no-compile --disable-pip-version-check \
    "${from_pypi[@]}" >&2
  "$python_env/bin/python" -c 'import torch, transformers'
  touch "$python_env/ready"
}

# Adds the Python package to the build in a folder.
add_python() {
  grep -qs '^DEEPNORM_PYTHON:BOOL=ON' "$1/CMakeCache.txt" ||
    cmake "$1" -DDEEPNORM_PYTHON=ON "-DPython_EXECUTABLE=$python_env/bin/python" >/dev/null
}

# Installs the tools that some tests call.
need_test_tools() {
  local python
  for python in python3 /usr/bin/python3 ""; do
    if [[ -n $python ]] && "$python" -c 'import jsonschema' 2>/dev/null; then break; fi
  done
  if [[ -z $python || ! -x $(type -P parallel) || ! -x $(type -P help2man) ]]; then
    install_packages "parallel help2man python3-jsonschema" "parallel help2man python jsonschema" ||
      exit 2
  fi
}
