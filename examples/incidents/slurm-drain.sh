#!/bin/sh
# Drains this host in Slurm when ftd's probes condemn it or an administrator drains it.
#
#   [incidents]
#   command = ["/etc/ftd/slurm-drain.sh"]
#
# The daemon's user needs the right to update nodes in Slurm. Resuming a node is left to a person.
set -eu

# Never act on `job` or `alert` events here: a job can say anything about any host.
case "$FTD_EVENT:$FTD_KIND" in
health:degraded | health:failed | drain:drained)
    exec scontrol update "NodeName=$FTD_HOST" State=DRAIN "Reason=ftd: $FTD_SUMMARY"
    ;;
esac
