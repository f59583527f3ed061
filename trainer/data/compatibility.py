"""Checks that a prepared data set has the ids that the job's tokenizer would produce."""

from collections.abc import Iterator

from trainer.data.chat.template import ChatTemplate
from trainer.data.store import Store
from trainer.data.tokenizers import Tokenizer
from trainer.errors import UserError


def require_same_ids(store: Store, tokenizer: Tokenizer, name: str) -> None:
    """Refuses data in which an id stands for another token. `name` is the job's tokenizer."""
    if not (metadata := store.description):
        return
    fingerprints = {tokenizer.fingerprint, tokenizer.origin.bare_fingerprint} - {None}
    is_known = fingerprints & {metadata["tokenizer_fingerprint"], metadata.get("bare_fingerprint")}
    in_job, in_data = tokenizer.added_tokens(), _added_tokens(store)
    clashes = [
        f", in which id {number} is {token}"
        for number, token in in_data.items()
        if in_job.get(number, token) != token and number <= metadata["largest_id"]
    ]
    if not is_known or clashes:
        raise UserError(
            f"{store.name} was made with another tokenizer ({metadata['tokenizer']}"
            f"{''.join(clashes[:1])}) than the job's ({name}). Set tokenizer to that one, or "
            "prepare the data again."
        )


def require_same_template(store: Store, tokenizer: Tokenizer) -> None:
    """A run keeps its tokenizer's template, which must be the one that its data is written in."""
    made_with = store.description.get("chat_template")
    if made_with and not (
        tokenizer.chat_template and ChatTemplate(tokenizer).fingerprint == made_with
    ):
        raise UserError(
            f"{store.name} was made with another chat template than the job's. Set "
            "data.chat_template to that one, or prepare the data again."
        )


def differences(store: Store, tokenizer: Tokenizer, joins_pairs: bool) -> Iterator[str]:
    """Warnings about usable data that would come out differently if it were prepared again."""
    metadata, start = store.description, list(tokenizer.start_ids)
    if store.kind == "text" and len(start) <= store.token_count:
        if store.tokens(0, len(start)).tolist() != start:
            yield "Its documents lack the tokenizer's start token. Prepare it again."
        elif metadata.get("start_ids", start) != start:
            yield "Its documents have a start token that the tokenizer lacks. Prepare it again."
        elif metadata.get("end_id", tokenizer.eos_id) != tokenizer.eos_id:
            yield (
                f"Its documents end with id {metadata['end_id']}, and the tokenizer's end token is "
                f"{tokenizer.eos_id}. Prepare it again."
            )
    if store.kind == "pairs" and metadata.get("joined_pairs", False) != joins_pairs:
        flag, change = ("join-pairs", "gains") if joins_pairs else ("no-join-pairs", "lacks")
        yield f"For this model, each target {change} a leading space. Prepare it with --{flag}."
    in_job, in_data = tokenizer.added_tokens(), _added_tokens(store)
    for number, token in in_data.items():
        if number <= metadata["largest_id"] and tokenizer.token_id(token) is None:
            yield f"It may hold {token}, which the tokenizer lacks. Use the one that made it."
            break
    if metadata and metadata["tokenizer_fingerprint"] != tokenizer.fingerprint:
        yield "It was made with the same vocabulary under other settings. Prepare it again."
    elif "added_tokens" in metadata and (new := in_job.keys() - in_data.keys()):
        yield f"Its tokenizer lacked {in_job[min(new)]}. Prepare it again if the text holds that."


def _added_tokens(store: Store) -> dict[int, str]:
    return {int(key): token for key, token in store.description.get("added_tokens", {}).items()}
