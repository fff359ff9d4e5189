# Completion for shmbuf, which works out the candidates itself. It exits with 3 to ask for files too.
_shmbuf() {
	local found candidate word=${COMP_WORDS[COMP_CWORD]}

	COMPREPLY=()
	found=$("${COMP_WORDS[0]}" completion -- "${COMP_WORDS[@]:1:COMP_CWORD}" 2>/dev/null)
	if (($? == 3)); then
		compopt -o default 2>/dev/null
		[[ $word ]] || found=${found:+$found$'\n'$(compgen -f)}
	fi
	while IFS= read -r candidate; do
		[[ $candidate ]] || continue
		printf -v candidate %q "$candidate"
		COMPREPLY+=("$candidate")
	done <<<"$found"
}
complete -F _shmbuf shmbuf
