#!/bin/sh
# Runs Locust as the owner of the checkout, so that ./results stays writable on the host.
# Docker creates a missing ./results as root; ./scenarios is mounted from the checkout and shows who owns it.
set -eu

if [ "$(id -u)" != 0 ]; then
    exec locust "$@"
fi
user=$(stat -c %u scenarios)
group=$(stat -c %g scenarios)
if [ "$(stat -c %u results)" = 0 ]; then
    chown "$user:$group" results
fi
# Locust looks for settings in the home folder, and root's is closed to others.
HOME=/tmp exec setpriv --reuid "$user" --regid "$group" --clear-groups locust "$@"
