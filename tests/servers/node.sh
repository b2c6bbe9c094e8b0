# shellcheck shell=bash disable=SC2034
# What the recipes in this folder have in common. Each runs one node in the foreground
# (`RECIPE run`), or a tool against it, and is told about that node by its environment:
#
#   NODE_DIR    its folder. Data stays there between runs; `extra.conf` is added to its configuration.
#   NODE_PORT   the first of ten ports that are its own. Clients connect to this one; the recipe may
#               use the next three and the ninth, proxies take the fifth and the tenth, and the rest
#               are the test's.
#   NODE_PEERS  in a cluster, the NODE_PORT of every member, this one included.
#   NODE_SECRET in a cluster, a random word that its members share.

dir=${NODE_DIR:?}
port=${NODE_PORT:?}
read -ra peers <<<"${NODE_PEERS:-$port}"

installed() {
  "$(dirname "${BASH_SOURCE[0]}")/../install" "$1"
}

# configure FILE: writes standard input and then the extra lines, so that those win.
configure() {
  touch "$dir/extra.conf"
  cat - "$dir/extra.conf" >"$1"
}
