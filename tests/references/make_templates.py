#!/usr/bin/env python3
"""Record how transformers renders small chat templates; null where it raises.

make_templates.py FIXTURES_DIR
"""

import json
import sys
from pathlib import Path

from common import make_tokenizer

MESSAGES = [{"role": "system", "content": " Be brief. "}, {"role": "user", "content": "héllo, wörld"}]
VALUES = "[none, missing, true, 1, 1.5, 'ab', [1], {'a': 1}]"
TESTS = "defined none boolean true false number integer float string iterable sequence mapping"
EXPRESSIONS = r"""
messages[::-1] | map(attribute='role') | join(',')
tools is iterable and tools | length > 0
tools is none, documents is none, bos_token, eos_token, add_generation_prompt
{"b": "<é&", "a": 1} | tojson
{"b": "<é&😀", "a": 1} | tojson(ensure_ascii=true)
{"b": [1, {}, [], {"c": none}], "a": true} | tojson(indent=2)
{"b": [1, 2], "a": "\n\"'"} | tojson(separators=(',', ':'), sort_keys=true)
[1.0, 0.00001, 0.0001, 1e16, 1.5e300] | tojson
missing | tojson
missing | length
missing | trim
missing | items | list
missing | default('x'), none | default('x'), '' | default('x', true)
missing.field
none | length
none | string, none | trim, true | string
messages[1]
messages | selectattr('role', 'equalto', 'user') | list | length
messages | rejectattr('role', 'in', ['user']) | first | items | list
messages | selectattr('name', 'undefined') | map(attribute='role') | list
messages | join('+', attribute='role')
messages[0].content.strip(), messages[0].content.lstrip(' B'), messages[0].content | trim('. ')
messages[1].content[1:4], messages[1].content[-1], messages[1].content | length
messages[1].content.find('w'), messages[1].content.rfind('l'), messages[1].content.find('z')
messages[1].content.split(', ')[-1], 'a b  c'.split(), 'a,b,c'.split(',', 1), 'a,b,c'.rsplit(',', 1)
'a=b=c'.partition('=') | list, 'a=b=c'.rpartition('=') | list, 'a'.rpartition('=') | list
'abc'.removeprefix('a'), 'abc'.removesuffix('x'), 'abc'.startswith(('x', 'a'))
'aaa' | replace('a', 'b', 2)
'aaa'.replace('a', 'b', 2), '{} and {x}'.format(1, x=2), '%s=%d' | format('a', 3)
'two wORDS' | title, 'two wORDS' | capitalize, 'two, words' | wordcount
'a\nb' | indent(2), 'a\nb' | indent(2, true), 'a\nb' | indent(width=2, first=true)
messages[0].get('name'), messages[0].get('name', 7), messages[0].keys() | list
7 // 2, -7 // 2, -7 % 3, 7 / 2, 4 / 2, 2 ** 5, 'ab' * 2, [1] + [2], 1 ~ 'a'
'3' | int, 'x' | int, '3.7' | int, 'x' | int(5), none | int, '2' | float, 'x' | float
2.5 | round, 3.5 | round, 2.567 | round(2), 7 | round
'a' + 1
'a' + none
{'b': 1, 'a': 2} | dictsort, [3, 1, 3] | unique | list, [3, 1] | sort, [3, 1] | max
"<a href='x'>&"
raise_exception('no')
0.00001, [0.0000001], {'a': [1e16, 0.5]}, 1e22 | string, [0.00001, 2.0] | join(' '), 123456789.0 * 1e9
'ab' | center(6), 'ab' | center(5), 'a long sentence that goes on' | truncate(12), '<b>a</b>  b' | striptags
'a long sentence that goes on' | truncate(12, true, '~', leeway=0), 'short' | truncate(3)
[1, 2, 3] | batch(2) | list, [1, 2, 3] | slice(2) | list, [1, 2] | sum, [2, 1] | min, 'abc' | reverse, 'ab' | list
messages | groupby('role') | map('first') | list, messages | sort(attribute='role', reverse=true) | map(attribute='role') | list
['b', 'A', 'a'] | sort, ['b', 'A', 'a'] | unique | list, {'b': 1, 'A': 2} | dictsort, ['b', 'C'] | max
'a&<b>"' | e | list | join, 'a b/é' | urlencode, -2.5 | abs, '%.2f %5s' | format(1.005, 'a')
2.5 | round(0, 'floor'), 2.1 | round(method='ceil'), 2.675 | round(2), 1234.5 | round(-2), '0x1f' | int(0, 16)
"it's a-b" | title, 'ßa' | upper, 'É' | lower, 'a\n\nb' | indent(2, blank=true), [] | first is undefined, [] | last is undefined
'a b'.title(), 'Ab'.swapcase(), '7'.zfill(3), 'a'.ljust(3, '.'), 'a'.rjust(3), 'a'.center(4, '*'), 'abc'.index('c')
'a\r\nb'.splitlines(), 'aab'.count('a'), '12'.isdigit(), ' '.isspace(), 'ab'.capitalize(), [1, 2, 1].count(1)
['a\n', "b'", 'c"\'', 'é\u007f'], {'a': none, 'b': true, 1: (1, 2)}
"""
STATEMENTS = [
    "{% set ns = namespace(n=0) %}{% for m in messages %}{% set ns.n = ns.n + 1 %}{% endfor %}{{ ns.n }}",
    "{% generation %}a{% endgeneration %} {%- generation -%} b {%- endgeneration %}",
    "{% for i in range(5) %}{% if i == 1 %}{% continue %}{% elif i == 3 %}{% break %}{% endif %}{{ i }}{% endfor %}",
    "{% for m in messages %}{{ loop.index0 }}{{ loop.last }}{{ loop.previtem is defined }}{% endfor %}",
    "  {% if true %}\r\n  a\r\n  {% endif %}\r\n{# note #}\nb\n",
    "{% macro twice(x, sep='-') %}{{ x }}{{ sep }}{{ x }}{% endmacro %}{{ twice(1) + twice(2, sep='+') }}",
    "{% set text %} a {% endset %}{{ text | trim }}{% set a, b = 1, 2 %}{{ a + b }}",
    "{% for x in missing %}a{% else %}b{% endfor %}",
    "{% if %}",
    "{{ 0.00001 }} {{ 1e16 }} {{ 0.1 + 0.2 }} {{ 100000.0 }} {{ 'a' ~ 0.5 }}",
]


def render(template: str) -> str | None:
    try:
        return make_tokenizer().apply_chat_template(
            MESSAGES, chat_template=template, tokenize=False, add_generation_prompt=True
        )
    except Exception:
        return None


if __name__ == "__main__":
    templates = [
        *(f"{{% for v in {VALUES} %}}{{{{ v is {test} }}}} {{% endfor %}}" for test in TESTS.split()),
        *(f"{{{{ [{expression}] }}}}" for expression in EXPRESSIONS.strip().splitlines()),
        *STATEMENTS,
    ]
    record = {"messages": MESSAGES, "rendered": {template: render(template) for template in templates}}
    Path(sys.argv[1], "templates.json").write_text(json.dumps(record, indent=1, ensure_ascii=False) + "\n")
