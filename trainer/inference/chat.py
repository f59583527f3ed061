"""The assistant's next turn: for many conversations at once, or streamed for one."""

from collections.abc import Iterator, Sequence

from trainer.data.chat.template import ChatTemplate, Conversation, TemplateRefusal
from trainer.errors import UserError
from trainer.inference import sampling as sampler
from trainer.inference.options import Sampling
from trainer.inference.session import InferenceSession
from trainer.inference.streaming import Streamer, text_pieces

_DEFAULT_CONTEXT = 2048  # every token attends to the whole KV cache, however little of it is full


def chat_template(session: InferenceSession) -> ChatTemplate:
    model = session.job.model
    if model.spec.kind != "decoder":
        raise UserError(
            f"Only a decoder can chat, and {session.source.name} is a {model.family} model. "
            "Use `trainer sample` without --chat, or `trainer eval`."
        )
    if not session.tokenizer.chat_template:
        raise UserError(
            f"{session.source.name} has no chat template, so it is probably a base model. Name "
            "its instruction-tuned version, or let it continue a text with `trainer sample`. To "
            "give it a template, add data.chat_template=FILE, or name a model in place of FILE."
        )
    return session.cached("chat template", lambda: ChatTemplate(session.tokenizer))


def sample_replies(
    session: InferenceSession, conversations: Sequence[Conversation], sampling: Sampling
) -> Iterator[list[str]]:
    """Each conversation's samples, in order. Every process must consume the whole iterator."""
    template, encoded = chat_template(session), []
    for number, conversation in enumerate(conversations, 1):
        try:
            encoded.append(_prompt(template, conversation))
        except TemplateRefusal as error:
            raise UserError(f"Input {number}: {error.message}") from None
        sampler.require_embedded(session, number, encoded[-1])
    written = sampler.sample_ids(session, encoded, sampling, template.end_ids)
    return (list(map(template.reply, samples)) for samples in written)


class Responder:
    """Making one reads the weights and compiles. After that, no conversation compiles again."""

    def __init__(self, session: InferenceSession) -> None:
        self._session, self._template = session, chat_template(session)
        job = session.job
        self.context = job.sequence_length
        if not session.sets("sequence_length"):  # a run may have trained on shorter sequences
            self.context = max(self.context, min(job.model.max_positions or 0, _DEFAULT_CONTEXT))
        self._ends = {*sampler.end_ids(session), *self._template.end_ids}
        program = sampler.sampling_program(session, 1, self.context)
        weights = sampler.session_weights(session, program)
        session.watchdog.expect("compiling")
        self._streamer = Streamer(program, weights, self.context, sampler.known_ids(session))
        session.cluster.gather("loaded")

    @classmethod
    def of(cls, session: InferenceSession) -> "Responder":
        return session.cached("responder", lambda: cls(session))

    def reply(self, conversation: Conversation, sampling: Sampling) -> Iterator[str]:
        """The text in pieces. A conversation that cannot be answered is refused at once."""
        prompt = self._fitted(conversation, min(sampling.max_tokens, self.context // 2))
        sampler.require_embedded(self._session, 1, prompt)
        limit = min(sampling.max_tokens, self.context - len(prompt) + 1)
        # Each turn draws other random numbers, and the first those of `trainer sample`.
        turn = sum(message["role"] == "assistant" for message in conversation.messages)
        ids = self._streamer.generate(prompt, limit, sampling, turn)
        cut = f"The reply was cut at {limit:,} tokens. Raise --max-tokens for more."
        if limit < sampling.max_tokens:
            cut = f"The reply was cut at the end of {self._described_context()}"
        return text_pieces(self._until_end(ids, cut), self._template.reply)

    def _until_end(self, ids: Iterator[int], cut: str) -> Iterator[int]:
        for token in ids:
            if token in self._ends:
                return
            yield token
        self._session.say(f"\n{cut}")

    def _fitted(self, conversation: Conversation, room: int) -> list[int]:
        """Without as many of the oldest exchanges as it takes to leave `room` for the reply."""
        messages = conversation.messages
        starts = [n for n, message in enumerate(messages) if message["role"] == "user"] or [0]
        for start in starts:
            kept = conversation.with_messages(messages[: starts[0]] + messages[start:])
            if len(prompt := _prompt(self._template, kept)) + room <= self.context:
                break
        if len(prompt) > self.context:
            raise UserError(
                f"With its template, the message has {len(prompt):,} tokens. Shorten it to fit "
                f"{self._described_context()}"
            )
        if dropped := start - starts[0]:
            self._session.say(
                f"The model no longer sees the first {dropped:,} messages, since the conversation "
                f"has outgrown {self._described_context()}"
            )
        return prompt

    def _described_context(self) -> str:
        can_grow = self.context < (self._session.job.model.position_limit or self.context + 1)
        return f"the context of {self.context:,} tokens." + " sequence_length=N sets it." * can_grow


def _prompt(template: ChatTemplate, conversation: Conversation) -> list[int]:
    return template.encode(template.render(conversation, prompt=True))
