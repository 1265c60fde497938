#!/usr/bin/env bash
# Rebuilds the virtual linac's Monte Carlo tables. Needs g++ and Geant4 11, for example:
#   micromamba create -n geant4 -c conda-forge geant4 && micromamba run -n geant4 tools/kernels/run.sh
set -euo pipefail
here=$(cd "$(dirname "$0")" && pwd)
tables=$here/../../src/epidverify/simulate/tables
prefix=$(geant4-config --prefix)
build=$(mktemp -d)
trap 'rm -r "$build"' EXIT

g++ -O2 -std=c++17 "$here/kernels.cc" -o "$build/kernels" -I"$prefix/include/Geant4" -I"$prefix/include" \
    -L"$prefix/lib" -Wl,-rpath,"$prefix/lib" $(geant4-config --libs-without-gui)

# Geant4 prints its banner on standard output too, so the table's lines carry a prefix.
table() { "$build/kernels" "$@" | sed -n 's/^csv://p' >"$build/$1.csv"; }
table attenuation
table water "${WATER_PHOTONS:-600000}"
table panel "${PANEL_PHOTONS:-1000000}"
table buildup "${BUILDUP_PHOTONS:-500000}"
mkdir -p "$tables"
mv "$build"/*.csv "$tables"
