#!/usr/bin/env bash
# Rebuilds the Monte Carlo tables that the dose engine is tested against. Needs g++ and Geant4 11:
#   micromamba create -n geant4 -c conda-forge geant4 && micromamba run -n geant4 tools/slabs/run.sh
set -euo pipefail
here=$(cd "$(dirname "$0")" && pwd)
tables=$here/../../tests/patient/slabs
prefix=$(geant4-config --prefix)
build=$(mktemp -d)
trap 'rm -r "$build"' EXIT

g++ -O2 -std=c++17 "$here/slabs.cc" -o "$build/slabs" -I"$prefix/include/Geant4" -I"$prefix/include" \
    -L"$prefix/lib" -Wl,-rpath,"$prefix/lib" $(geant4-config --libs-without-gui)

mkdir -p "$tables"
table() {
    # Geant4 prints its banner on standard output too, so the table's lines carry a prefix.
    "$build/slabs" "$@" | sed -n 's/^csv://p' >"$build/table.csv"
    mv "$build/table.csv" "$tables/$1-$2.csv"
}
for phantom in water lung bone chest; do
    table $phantom 6 1500000
    table $phantom 10 1500000
done
table water 18 600000
table lung 18 600000
