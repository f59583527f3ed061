"""`trainer tokenizer`, `trainer prepare` and `trainer preview`."""

import json
import os
from typing import Any

import click

from trainer.cli.options import json_option, overrides_argument, reading_options
from trainer.config.data import Reading
from trainer.errors import UserError
from trainer.io.files import prepared_files

PREVIEW_ROWS = 2000


@click.command()
@click.argument("inputs", metavar="INPUT...", nargs=-1, required=True)
@click.option(
    "--vocab-size", type=click.IntRange(1, 2**24), required=True, help="The size of the vocabulary."
)
@click.option("--output", metavar="FILE", required=True, help="The model to write.")
@click.option("--algorithm", type=click.Choice(["bpe", "unigram"]), default="bpe")
@click.option("--normalize", is_flag=True, help="Apply NFKC and collapse runs of spaces.")
@click.option(
    "--sample-mb",
    type=click.IntRange(min=1),
    default=100,
    help="How much text to learn from, drawn evenly from all the inputs.",
)
@click.option("--overwrite", is_flag=True, help="Replace an existing file.")
@reading_options
def tokenizer(
    inputs: tuple[str, ...],
    vocab_size: int,
    output: str,
    algorithm: str,
    normalize: bool,
    sample_mb: int,
    overwrite: bool,
    reading: Reading,
) -> None:
    """Train a SentencePiece tokenizer on files, folders, globs or hf:NAME."""
    from trainer.data.records import raw_files
    from trainer.data.tokenizer_training import train_sentencepiece
    from trainer.io import files

    if output.lower().endswith((".json", ".txt", "/")) or os.path.isdir(output):
        raise UserError(f"--output {output} must name a SentencePiece file, such as my.model.")
    if files.stat(output) and not overwrite:
        raise UserError(f"{output} exists. Choose another --output, or add --overwrite.")
    model = train_sentencepiece(
        raw_files(inputs), reading, vocab_size, sample_mb * 10**6, algorithm, not normalize
    )
    files.write_bytes(output, model)
    click.echo(f"{output}: {vocab_size:,} pieces")


@click.command()
@click.argument("inputs", metavar="INPUT...", nargs=-1, required=True)
@click.option(
    "--tokenizer",
    "tokenizer_name",
    metavar="T",
    required=True,
    help="A tokenizer's file, folder or Hugging Face id, or `bytes`.",
)
@click.option("--output", metavar="PREFIX", required=True, help="Writes PREFIX.bin and PREFIX.idx.")
@click.option(
    "--kind",
    type=click.Choice(["text", "pairs", "masked", "chat", "preference"]),
    help="Documents, input/target pairs, BERT's features, conversations, or DPO's pairs. "
    "By default, the first record decides.",
)
@click.option(
    "--chat-template",
    metavar="NAME",
    help="A Jinja file, or a model whose template is borrowed. Default: the tokenizer's own.",
)
@click.option(
    "--join-pairs/--no-join-pairs",
    default=None,
    help="Tokenize each target as the rest of its input, for a decoder, or alone, for T5. "
    "By default, the first if the tokenizer has a start token.",
)
@click.option("--overwrite", is_flag=True, help="Replace an existing data set.")
@json_option
@reading_options
def prepare(
    inputs: tuple[str, ...],
    tokenizer_name: str,
    output: str,
    kind: Any,
    chat_template: str | None,
    join_pairs: bool | None,
    overwrite: bool,
    as_json: bool,
    reading: Reading,
) -> None:
    """Tokenize files, folders, globs or hf:NAME into Megatron's .bin and .idx.

    If it is stopped, the same command resumes.
    """
    from trainer.data import prepare as preparing
    from trainer.data.chat.loading import use_chat_template
    from trainer.data.conversion import Conversion
    from trainer.data.records import detect_kind, raw_files
    from trainer.data.store import describe
    from trainer.data.tokenizers import load_tokenizer

    if not os.path.basename(output).strip("."):
        raise UserError(f"--output {output} is a folder. Add a name, as in data/corpus.")
    found = raw_files(inputs)
    if clash := {file.path for file in found} & set(prepared_files(output)):
        raise UserError(f"{clash.pop()} is both an input and an output. Choose another --output.")
    loaded = use_chat_template(load_tokenizer(tokenizer_name), chat_template)
    kind = kind or detect_kind(found, reading)
    for_decoder = bool(loaded.start_ids) if join_pairs is None else join_pairs
    conversion = Conversion(found, reading, kind, loaded, loaded.vocab_size, for_decoder)
    summary = preparing.summary(preparing.prepare(conversion, output, overwrite))
    click.echo(json.dumps(describe(output)) if as_json else f"{output}: {summary}")


@click.command()
@click.argument("job")
@overrides_argument
@click.option("--count", type=click.IntRange(0), default=2, help="Examples to show of each corpus.")
@click.option(
    "--all",
    "every_row",
    is_flag=True,
    help=f"Check and count every row of raw files, not only the first {PREVIEW_ROWS:,}.",
)
@json_option
def preview(
    job: str, overrides: tuple[str, ...], count: int, every_row: bool, as_json: bool
) -> None:
    """Show the tokens of JOB's first examples, with the scored ones marked, and count the rest.

    It reads no weights and uses no device.
    """
    from trainer.config.job import load_job
    from trainer.report import preview as previewing

    result = previewing.preview(
        load_job(job, overrides), count, None if every_row else PREVIEW_ROWS
    )
    click.echo(json.dumps(result) if as_json else previewing.render(result))


COMMANDS = tokenizer, prepare, preview
