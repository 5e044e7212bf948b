#!/usr/bin/env bash
# Installs those programs of the heavy tests and the benchmarks that are not on PATH: `make programs`.
# What does not come from apt goes into the given folder. The status is 1 if any is still missing.
set -uo pipefail
tools=${1:?usage: install_programs.sh FOLDER}
status=0

has() { command -v "$1" >/dev/null; }

give_up() {
    echo "Cannot install $1: $2." >&2
    status=1
}

from_apt() {
    local sudo=""
    [ "$(id -u)" = 0 ] || sudo=sudo
    if ! has apt-get || ! has "${sudo:-apt-get}"; then
        give_up "$*" "that takes apt-get, and root or sudo. Use your system's package manager"
        return
    fi
    echo "Installing $* with ${sudo:+sudo }apt-get"
    $sudo apt-get update -qq &&
        $sudo env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends "$@" >/dev/null ||
        give_up "$*" "apt-get failed"
}

from_conda_forge() {
    local folder=$1 package=$2
    if ! has micromamba; then
        give_up "$package" "micromamba is not on PATH. Install that, or put the program on PATH yourself"
        return
    fi
    echo "Installing $package into $tools/$folder"
    micromamba create -y -q -p "$tools/$folder" -c conda-forge "$package" || give_up "$package" "micromamba failed"
}

from_npm() {
    local folder=$1 package=$2
    if ! has npm; then
        give_up "$package" "npm is not on PATH. Install Node.js"
        return
    fi
    echo "Installing $package into $tools/$folder"
    npm install --silent --no-audit --no-fund --prefix "$tools/$folder" "$package" || give_up "$package" "npm failed"
}

packages=()
has chromium || has chromium-browser || packages+=(chromium)
has ip || packages+=(iproute2)
has nginx && [ -e /usr/lib/nginx/modules/ngx_http_echo_module.so ] || packages+=(nginx libnginx-mod-http-echo)
has openssl || packages+=(openssl)
# Debian's npm conflicts with a Node.js from elsewhere, which brings its own.
has azurite-blob || has npm || packages+=(npm)
[ ${#packages[@]} = 0 ] || from_apt "${packages[@]}"

has minio || from_conda_forge minio minio-server
has llama-bench || from_conda_forge llama 'llama.cpp=*=cpu*'
has azurite-blob || from_npm azurite azurite@3.35.0
exit $status
