"""The final reply of a response: what follows the reasoning, in any model family's markup."""

import re

_REASONING_END = re.compile(
    r"</(?:\w+:)?(?:think|thinking|thought|reasoning)>|\[/THINK\]|◁/think▷|<channel\|>"
    r"|<\|(?:end_of_thought|END_THINKING|end_think)\|>|<\|channel\|>final[^<]{0,20}<\|message\|>"
    r"|<\|im_start\|>answer|\[BEGIN FINAL RESPONSE\]"
)
# What remains of the Harmony format after a server has removed the special tokens.
_STRIPPED_HARMONY = ("analysis", "assistantfinal")
_REASONING_START = re.compile(
    r"\s*+(?:<(?:\w+:)?(?:think|thinking|thought|reasoning)>|\[THINK\]|◁think▷|<\|channel>thought"
    r"|<\|(?:begin_of_thought|START_THINKING|think)\|>|(?:<\|start\|>assistant)?<\|channel\|>analysis"
    r"|<\|im_start\|>think)"
)
_BOX_TOKENS = re.compile(r"<\|begin_of_box\|>([^<]{0,500})<\|end_of_box\|>")
_SPECIAL_TOKEN = re.compile(
    r"<[|｜][\w▁]{1,40}[|｜]?>|<\w{1,40}\|>|<end_of_turn>|</s>|\[END FINAL RESPONSE\]"
)
_FENCE = re.compile(r"^[ \t]{0,8}(?:```|~~~)[^`\n]*$", re.MULTILINE)
_UNFENCED_CODE = re.compile(
    r"\n(?:def \w++\(|class \w++[:(]|#include ?[<\"]|from [\w.]++ import |import [\w.]++\n|function \w++\()"
)


def get_final_reply(response: str) -> str:
    """Return the text after the reasoning, without special tokens. It is empty if the reasoning never ends."""
    reply = response
    if response.startswith(_STRIPPED_HARMONY[0]):
        reply = response.rpartition(_STRIPPED_HARMONY[1])[2]
    if "<" in reply or "[" in reply or "◁" in reply:
        reply = _REASONING_END.split(reply)[-1]
        if _REASONING_START.match(reply):
            return ""
        reply = _SPECIAL_TOKEN.sub("", _BOX_TOKENS.sub(r"\\boxed{\1}", reply))
    return reply.strip()


def split_code_blocks(reply: str) -> list[str]:
    """Split `reply` into prose and code, alternately. The first and last items are prose, and may be empty."""
    parts = _FENCE.split(reply) if "```" in reply or "~~~" in reply else [reply]
    if len(parts) == 1 and (code := _UNFENCED_CODE.search(f"\n{reply}")):
        # Without a fence, the code ends with its last indented line.
        last_line = max(reply.rfind("\n "), reply.rfind("\n\t"), code.start())
        end = reply.find("\n", last_line + 1) % (len(reply) + 1)
        return [reply[: code.start()], reply[code.start() : end], reply[end:]]
    return parts if len(parts) % 2 else [*parts, ""]
