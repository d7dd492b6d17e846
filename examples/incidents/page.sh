#!/bin/sh
# Posts each incident that needs a person, as JSON, to a webhook.
#
#   [incidents]
#   command = ["/etc/ftd/page.sh", "/etc/ftd/pager.curl"]
#
# The second file holds curl's options, such as `url = "https://pager.example/hook"`. A secret in
# there, readable by group ftd alone, stays out of the process list.
set -eu

case "$FTD_EVENT:$FTD_KIND" in
health:degraded | health:failed | job:failed | alert:kept | alert:overdue)
    exec curl --config "$1" --silent --show-error --fail --max-time 20 \
        --header "Content-Type: application/json" --data-binary @-
    ;;
esac
