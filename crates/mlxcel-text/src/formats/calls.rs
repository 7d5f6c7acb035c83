//! The formats of tool calls. Where several open alike, a reply is tried against them in this order.

use super::call_format::Head::{Filler, Marker, Name};
use super::call_format::{Arguments, CallFormat, CallPlace, Repeat, Tags};
use super::syntax::{COMPACT_JSON, GEMMA, GEMMA_IN_PARENTHESES, JSON, PYTHON};

pub(crate) static CALL_FORMATS: [CallFormat; 33] = [
    HERMES,
    QWEN_CODER,
    GLM_4_5,
    GLM_4_7,
    MINIMAX,
    GEMMA_4,
    LFM2,
    MISTRAL,
    MISTRAL_WITH_ID,
    MISTRAL_LIST,
    HARMONY,
    HARMONY_ON_COMMENTARY,
    HARMONY_ON_ANALYSIS,
    MUSE,
    INKLING,
    INKLING_UNADDRESSED,
    DEEPSEEK_V3_1,
    DEEPSEEK_R1,
    DEEPSEEK_V4,
    KIMI,
    COMMAND_R,
    GRANITE,
    GRANITE_IN_TAGS,
    LLAMA,
    LLAMA_TAGGED,
    QWEN_CODER_UNWRAPPED,
    MINIMAX_UNWRAPPED,
    DEEPSEEK_V4_UNWRAPPED,
    MUSE_UNADDRESSED,
    MUSE_UNWRAPPED,
    GEMMA_4_IN_PARENTHESES,
    MISTRAL_WITHOUT_MARKER,
    KIMI_WITHOUT_PREFIX,
];

/// Qwen2.5 and Qwen3 write this too. So does any model whose template shows no tools, since it is
/// told to.
const HERMES: CallFormat = CallFormat {
    family: "Hermes",
    open: &["<tool_call>\n"],
    head: &[Marker(r#"{"name": ""#), Name, Marker(r#"", "arguments": "#)],
    arguments: Arguments::Member(&JSON),
    close: &["\n</tool_call>"],
    ..CallFormat::USUAL
};

/// Qwen3.5 and later, and Nemotron 3, write this too.
const QWEN_CODER: CallFormat = CallFormat {
    family: "Qwen3-Coder",
    open: &["<tool_call>\n"],
    head: &[Marker("<function="), Name, Marker(">\n")],
    arguments: Arguments::Tagged(Tags {
        before_key: "<parameter=",
        before_value: ">\n",
        before_json: None,
        after_value: "\n</parameter>\n",
        end: "</function>",
    }),
    close: &["\n</tool_call>"],
    ..CallFormat::USUAL
};

const GLM_4_5: CallFormat = CallFormat {
    family: "GLM-4.5",
    open: &["<tool_call>"],
    head: &[Name, Marker("\n")],
    arguments: Arguments::Tagged(Tags {
        before_key: "<arg_key>",
        before_value: "</arg_key>\n<arg_value>",
        before_json: None,
        after_value: "</arg_value>\n",
        end: "</tool_call>",
    }),
    needs_known_name: true,
    ends_turn: Some("<|observation|>"),
    ..CallFormat::USUAL
};

const GLM_4_7: CallFormat = CallFormat {
    family: "GLM-4.7",
    head: &[Name],
    arguments: Arguments::Tagged(Tags {
        before_key: "<arg_key>",
        before_value: "</arg_key><arg_value>",
        before_json: None,
        after_value: "</arg_value>",
        end: "</tool_call>",
    }),
    ..GLM_4_5
};

const MINIMAX: CallFormat = CallFormat {
    family: "MiniMax",
    open: &["<minimax:tool_call>\n"],
    head: &[Marker("<invoke name=\""), Name, Marker("\">\n")],
    arguments: Arguments::Tagged(Tags {
        before_key: "<parameter name=\"",
        before_value: "\">",
        before_json: None,
        after_value: "</parameter>\n",
        end: "</invoke>\n",
    }),
    repeat: Repeat::Listed(""),
    close: &["</minimax:tool_call>"],
    ..CallFormat::USUAL
};

const GEMMA_4: CallFormat = CallFormat {
    family: "Gemma 4",
    open: &["<|tool_call>"],
    head: &[Marker("call:"), Name],
    arguments: Arguments::Literal(&GEMMA),
    close: &["<tool_call|>"],
    ends_turn: Some("<|tool_response>"),
    ..CallFormat::USUAL
};

const LFM2: CallFormat = CallFormat {
    family: "LFM2",
    open: &["<|tool_call_start|>", "["],
    head: &[Name],
    arguments: Arguments::Literal(&PYTHON),
    repeat: Repeat::Listed(", "),
    close: &["]", "<|tool_call_end|>"],
    ..CallFormat::USUAL
};

const MISTRAL: CallFormat = CallFormat {
    family: "Mistral",
    open: &["[TOOL_CALLS]"],
    head: &[Name, Marker("[ARGS]")],
    ..CallFormat::USUAL
};

const MISTRAL_WITH_ID: CallFormat = CallFormat {
    family: "Mistral Small 3.2",
    head: &[Name, Marker("[CALL_ID]"), Filler { usual: "abcdefghi", until: "[ARGS]" }],
    ..MISTRAL
};

const MISTRAL_LIST: CallFormat = CallFormat {
    family: "Mistral Nemo",
    open: &["[TOOL_CALLS]", "["],
    repeat: Repeat::Listed(", "),
    close: &["]"],
    ..HERMES
};

/// gpt-oss names the tool before the channel or after it.
const HARMONY: CallFormat = CallFormat {
    family: "Harmony",
    place: CallPlace::First,
    open: &[" to=functions."],
    head: &[Name, Marker("<|channel|>"), Filler { usual: "commentary json", until: "<|message|>" }],
    repeat: Repeat::Never,
    ends_turn: Some("<|call|>"),
    ..CallFormat::USUAL
};

const HARMONY_ON_COMMENTARY: CallFormat = CallFormat {
    open: &["<|channel|>commentary to=functions."],
    head: &[Name, Filler { usual: " <|constrain|>json", until: "<|message|>" }],
    ..HARMONY
};

const HARMONY_ON_ANALYSIS: CallFormat =
    CallFormat { open: &["<|channel|>analysis to=functions."], ..HARMONY_ON_COMMENTARY };

/// Each call is a message of its own, which names the tool as its recipient and again in its body.
const MUSE: CallFormat = CallFormat {
    family: "Muse Glimmer",
    place: CallPlace::First,
    open: &[" to="],
    head: &[
        Name,
        Marker("<|message|>"),
        Marker("<atem:function_calls>\n"),
        Marker("<atem:invoke name=\""),
        Name,
        Marker("\">\n"),
    ],
    arguments: Arguments::Tagged(Tags {
        before_key: "<atem:parameter name=\"",
        before_value: "\">",
        before_json: None,
        after_value: "</atem:parameter>\n",
        end: "</atem:invoke>\n",
    }),
    repeat: Repeat::Listed("</atem:function_calls><|eom|><|start|>assistant to="),
    close: &["</atem:function_calls>"],
    ..CallFormat::USUAL
};

/// Each call is a message of its own. Nothing opens it but the tool's name, as the recipient.
const INKLING: CallFormat = CallFormat {
    family: "Inkling",
    place: CallPlace::First,
    head: &[
        Name,
        Marker("<|content_invoke_tool_json|>"),
        Marker(r#"{"name":""#),
        Name,
        Marker(r#"","args":"#),
    ],
    arguments: Arguments::Member(&COMPACT_JSON),
    repeat: Repeat::Listed("<|end_message|><|message_model|>"),
    close: &["<|end_message|>"],
    ..CallFormat::USUAL
};

const INKLING_UNADDRESSED: CallFormat = CallFormat {
    open: &["<|content_invoke_tool_json|>"],
    head: &[Marker(r#"{"name":""#), Name, Marker(r#"","args":"#)],
    repeat: Repeat::Listed("<|end_message|><|message_model|><|content_invoke_tool_json|>"),
    ..INKLING
};

const DEEPSEEK_V3_1: CallFormat = CallFormat {
    family: "DeepSeek-V3.1",
    open: &["<｜tool▁calls▁begin｜>"],
    head: &[Marker("<｜tool▁call▁begin｜>"), Name, Marker("<｜tool▁sep｜>")],
    tail: &["<｜tool▁call▁end｜>"],
    repeat: Repeat::Listed(""),
    close: &["<｜tool▁calls▁end｜>"],
    ..CallFormat::USUAL
};

const DEEPSEEK_R1: CallFormat = CallFormat {
    family: "DeepSeek-R1",
    head: &[Marker("<｜tool▁call▁begin｜>function<｜tool▁sep｜>"), Name, Marker("\n```json\n")],
    tail: &["\n```", "<｜tool▁call▁end｜>"],
    repeat: Repeat::Listed("\n"),
    ..DEEPSEEK_V3_1
};

/// Of each tag, only `｜DSML｜` is a token.
const DEEPSEEK_V4: CallFormat = CallFormat {
    family: "DeepSeek-V4",
    open: &["<｜DSML｜tool_calls>\n"],
    head: &[Marker("<｜DSML｜invoke name=\""), Name, Marker("\">\n")],
    arguments: Arguments::Tagged(Tags {
        before_key: "<｜DSML｜parameter name=\"",
        before_value: "\" string=\"true\">",
        before_json: Some("\" string=\"false\">"),
        after_value: "</｜DSML｜parameter>\n",
        end: "</｜DSML｜invoke>\n",
    }),
    repeat: Repeat::Listed(""),
    close: &["</｜DSML｜tool_calls>"],
    ..CallFormat::USUAL
};

const KIMI: CallFormat = CallFormat {
    family: "Kimi K2",
    open: &["<|tool_calls_section_begin|>"],
    head: &[
        Marker("<|tool_call_begin|>functions."),
        Name,
        Filler { usual: ":0", until: "<|tool_call_argument_begin|>" },
    ],
    tail: &["<|tool_call_end|>"],
    repeat: Repeat::Listed(""),
    close: &["<|tool_calls_section_end|>"],
    ..CallFormat::USUAL
};

const COMMAND_R: CallFormat = CallFormat {
    family: "Command R",
    open: &["<|START_ACTION|>", "[\n    "],
    head: &[
        Marker(r#"{"tool_call_id": "0", "tool_name": ""#),
        Name,
        Marker(r#"", "parameters": "#),
    ],
    arguments: Arguments::Member(&JSON),
    repeat: Repeat::Listed(",\n    "),
    close: &["\n]", "<|END_ACTION|>"],
    ..CallFormat::USUAL
};

/// Granite 3's format. Granite 4 writes [`HERMES`].
const GRANITE: CallFormat =
    CallFormat { family: "Granite 3", open: &["<|tool_call|>", "["], ..MISTRAL_LIST };

/// What Granite 3.1 writes, whatever its template asks for.
const GRANITE_IN_TAGS: CallFormat =
    CallFormat { open: &["<tool_call>", "["], close: &["]", "</tool_call>"], ..GRANITE };

const LLAMA: CallFormat = CallFormat {
    family: "Llama 3",
    place: CallPlace::First,
    head: &[Marker(r#"{"name": ""#), Name, Marker(r#"", "parameters": "#)],
    arguments: Arguments::Member(&JSON),
    repeat: Repeat::Listed("; "),
    needs_known_name: true,
    ends_turn: Some("<|eom_id|>"),
    ..CallFormat::USUAL
};

const LLAMA_TAGGED: CallFormat = CallFormat {
    place: CallPlace::Anywhere,
    open: &["<|python_tag|>"],
    needs_known_name: false,
    ..LLAMA
};

const QWEN_CODER_UNWRAPPED: CallFormat = CallFormat {
    open: &["<function="],
    head: &[Name, Marker(">\n")],
    is_stray: true,
    ..QWEN_CODER
};

const MINIMAX_UNWRAPPED: CallFormat = CallFormat {
    open: &["<invoke name=\""],
    head: &[Name, Marker("\">\n")],
    repeat: Repeat::Whole,
    is_stray: true,
    ..MINIMAX
};

const DEEPSEEK_V4_UNWRAPPED: CallFormat = CallFormat {
    open: &["<｜DSML｜invoke name=\""],
    head: &[Name, Marker("\">\n")],
    repeat: Repeat::Whole,
    is_stray: true,
    ..DEEPSEEK_V4
};

const MUSE_UNADDRESSED: CallFormat = CallFormat {
    place: CallPlace::Anywhere,
    open: &["<atem:function_calls>\n"],
    head: &[Marker("<atem:invoke name=\""), Name, Marker("\">\n")],
    repeat: Repeat::Listed(""),
    is_stray: true,
    ..MUSE
};

/// Also a second call within one message.
const MUSE_UNWRAPPED: CallFormat = CallFormat {
    open: &["<atem:invoke name=\""],
    head: &[Name, Marker("\">\n")],
    repeat: Repeat::Whole,
    ..MUSE_UNADDRESSED
};

const GEMMA_4_IN_PARENTHESES: CallFormat =
    CallFormat { arguments: Arguments::Literal(&GEMMA_IN_PARENTHESES), is_stray: true, ..GEMMA_4 };

const MISTRAL_WITHOUT_MARKER: CallFormat = CallFormat { head: &[Name], is_stray: true, ..MISTRAL };

const KIMI_WITHOUT_PREFIX: CallFormat = CallFormat {
    head: &[
        Marker("<|tool_call_begin|>"),
        Name,
        Filler { usual: ":0", until: "<|tool_call_argument_begin|>" },
    ],
    is_stray: true,
    ..KIMI
};

/// The rest of a gpt-oss call whose header is garbled, from its recipient on.
pub(crate) static HARMONY_RECIPIENT: CallFormat =
    CallFormat { open: &["to="], is_stray: true, ..HARMONY_ON_COMMENTARY };

/// The format that the instructions in `prompt` ask for, for a template that shows no calls.
pub(crate) fn asked_for_by(prompt: &str) -> Option<&'static CallFormat> {
    prompt.contains(GRANITE.opener()).then_some(&GRANITE)
}
