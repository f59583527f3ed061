#!/usr/bin/env bash
# comment.sh NUMBER FILE: post FILE on a pull request, in place of our earlier comment if any.
set -euo pipefail
number=$1 file=$2
issues="repos/$GITHUB_REPOSITORY/issues"
marker="<!-- meshpod review -->"

[ -s "$file" ] || printf '%s\nThe preview did not run; see the workflow log.\n' "$marker" >"$file"

ours=".[] | select(.user.type == \"Bot\" and (.body | startswith(\"$marker\"))) | .id"
earlier=$(gh api --paginate "$issues/$number/comments" --jq "$ours" | tail -n 1)
if [ -n "$earlier" ]; then
    gh api --silent --method PATCH "$issues/comments/$earlier" --field "body=@$file"
else
    gh api --silent --method POST "$issues/$number/comments" --field "body=@$file"
fi
