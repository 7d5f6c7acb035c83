//! Small templates, each with the habits of some published ones.

/// It prints every role and call, and insists on nothing.
pub const LENIENT: &str = "{% for t in tools or [] %}({{ t.function.name }}){% endfor %}\
    {% for m in messages %}{{ m.role }}:{{ m.content }}\
    {% for c in m.tool_calls %}[{{ c.function.name }}{{ c.function.arguments | tojson }}]{% endfor %}|\
    {% endfor %}{% if add_generation_prompt %}assistant:{% endif %}";

/// Users and the assistant take turns, and there is nobody else.
pub const ALTERNATING: &str = "{% for m in messages %}\
    {% if m.role != loop.cycle('user', 'assistant') %}{{ raise_exception('take turns') }}{% endif %}\
    {{ m.role }}:{{ m.content | trim }}|{% endfor %}";

/// It keeps the last system message, at the start, and drops tools without a word.
pub const HOISTING: &str = "{{ (messages | selectattr('role', 'eq', 'system') | list | last or {}).content }}#\
    {% for m in messages if m.role in ['user', 'assistant'] %}{{ m.role }}:{{ m.content }}|{% endfor %}";

/// One call a message, with no text beside it; results need a name, and arguments are an object.
pub const SINGLE_CALLS: &str = "{% for t in tools or [] %}({{ t.function.name }}){% endfor %}\
    {% for m in messages %}\
    {% if m.role == 'system' and not loop.first %}{{ raise_exception('system first') }}\
    {% elif m.tool_calls %}{% set f = m.tool_calls[0].function %}\
    [{{ f.name }}{% for k, v in f.arguments.items() %} {{ k }}={{ v }}{% endfor %}]\
    {% elif m.role == 'tool' %}{{ m.name + '>' + m.content }}\
    {% else %}{{ m.role }}:{{ m.content }}{% endif %}|{% endfor %}";

/// Ids have nine letters or digits, arguments are a text, and answers alternate with questions.
pub const SHORT_IDS: &str = "{% macro id(id) %}\
    {% if id | length != 9 or not id.isalnum() %}{{ raise_exception('bad id') }}{% endif %}{{ id }}{% endmacro %}\
    {% for t in tools or [] %}({{ t.function.name }}){% endfor %}{% set ns = namespace(next='user') %}\
    {% for m in messages %}\
    {% if m.role == 'system' and loop.first %}system:{{ m.content }}\
    {% elif m.tool_calls %}{% for c in m.tool_calls %}[{{ id(c.id) }} {{ c.function.name + c.function.arguments }}]{% endfor %}\
    {% elif m.role == 'tool' %}{{ id(m.tool_call_id) }}>{{ m.content }}\
    {% elif m.role != ns.next or not m.content %}{{ raise_exception('take turns') }}\
    {% else %}{% set ns.next = 'user' if m.role == 'assistant' else 'assistant' %}{{ m.role }}:{{ m.content }}\
    {% endif %}|{% endfor %}";

/// Beside a call it takes `thinking` or a text. A result needs a call before it.
pub const CHANNELS: &str = "{% for t in tools or [] %}({{ t.function.name }}){% endfor %}\
    {% for m in messages if m.role != 'system' or m == messages[0] %}\
    {% if m.tool_calls and m.content and m.thinking %}{{ raise_exception('not both') }}\
    {% elif m.tool_calls %}~{{ m.content or m.thinking }}~[{{ m.tool_calls[0].function | tojson }}]\
    {% elif m.role == 'tool' and not loop.previtem.tool_calls %}{{ raise_exception('no call') }}\
    {% else %}{{ m.role }}:{{ m.content }}{% endif %}|{% endfor %}";

/// It shows tools and results, but no calls.
pub const NO_CALLS: &str = "{% for t in tools or [] %}({{ t.function.name }}){% endfor %}\
    {% for m in messages %}{{ m.role }}:{{ m.content }}|{% endfor %}";

pub const ALL: [&str; 7] =
    [LENIENT, ALTERNATING, HOISTING, SINGLE_CALLS, SHORT_IDS, CHANNELS, NO_CALLS];
