"""The conventional names of columns, each tuple in order of priority."""

CONVERSATIONS = ("messages", "conversations", "conversation", "chat", "dialogue", "dialog", "turns")
QUESTIONS = ("question", "problem", "query", "prompt", "instruction", "input", "problem_statement", "user")
NESTED_QUESTIONS = ("question.stem",)
QUESTION_PREFIXES = ("instruction", "context", "passage")
QUESTION_BODIES = ("body", "paragraph", "story", "article", "background", "scenario", "premise", "table")
"""These precede the question only if they hold prose, since they may also hold a title or an identifier."""
QUESTION_SUFFIXES = ("input", "hypothesis", "starter_code")
OPTIONS = ("options", "choices", "answer_choices", "answer_options", "question.choices")
SYSTEM_PROMPTS = ("system", "system_prompt", "system_message")

RESPONSES = (
    "response", "completion", "output", "generation", "model_response", "model_output", "assistant",
    "generated_solution", "model_solution", "model_answer", "trace",
)  # fmt: skip
TEXT_KEYS = ("content", "text", "value", *RESPONSES, "solution", "step")
"""The key of the text, where a candidate or a step is an object."""
RESPONSE_LISTS = ("generations", "responses", "completions", "outputs", "candidates", "solutions", "traces")
SOLUTIONS = ("solution", "rationale", "reference_solution", "explanation", "answer")
TEACHERS = ("teacher", "teacher_model", "generator", "generation_model", "model", "model_name")

EXPLICIT_GOLDS = (
    "gold", "gold_answer", "golden_answer", "golden_answers", "gold_answers", "expected_answer",
    "correct_answer", "reference_answer", "ground_truth_answer", "gt_answer", "true_answer", "ground_truth",
    "reward_model.ground_truth", "gt", "target",
)  # fmt: skip
ANSWERS = ("answer", "final_answer", "answers")
"""These may hold either the gold or the model's own answer."""
OPTION_KEYS = (
    "answerkey", "answer_key", "answer_letter", "correct_option", "correct_choice", "answer_idx",
    "answer_index", "gold_index", "cop", "correct", "label",
)  # fmt: skip
REFERENCE_SOLUTIONS = ("solution", "reference_solution", "ground_truth_solution")
GOLDS = (*EXPLICIT_GOLDS, *ANSWERS, "answerkey", "answer_key", "correct", *REFERENCE_SOLUTIONS)

IMAGES = ("images", "image", "image_url", "image_urls", "image_path", "image_paths", "img", "decoded_image")
MEDIA = tuple(
    kind + suffix
    for kind in ("video", "audio")
    for suffix in ("", "s", "_path", "_paths", "_url", "_urls", "_file", "_files")
)

KNOWN_NAMES = {*CONVERSATIONS, *QUESTIONS, *RESPONSES, *RESPONSE_LISTS, *SOLUTIONS, *GOLDS, *IMAGES}
NEVER_PER_CANDIDATE = {
    *CONVERSATIONS, *QUESTIONS, *IMAGES, *GOLDS, *OPTIONS,
    "history", "tools", "tags", "topics", "keywords", "categories", "skills",
} - {"correct", "answers"}  # fmt: skip
"""Lists that describe the question, even if they are as long as the list of candidates."""
