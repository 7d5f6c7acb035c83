"""Print seeded expressions, each with its variables and with what transformers' Jinja makes of it.

Those on which Jinja fails are left out.
"""

import json
import random
import re

from jinja2.filters import FILTERS
from transformers.utils.chat_template_utils import _compile_jinja_template

CASES_PER_FORM = 300
# What chance decides, and what only a web page needs.
UNCHECKED_FILTERS = {"random", "urlize"}

# Each name in braces is a variable of that kind, and `{text2}` is a second text.
FILTER_FORMS = """
{number}|abs ; namespace(a={any})|attr('a') ; {texts}|batch({count})|list
{texts}|batch({count}, {text})|list ; {text}|capitalize ; {text}|center({width}) ; {text}|center
{sized}|count ; {sized}|length ; missing|length ; {any}|d({text}) ; missing|default({any})
{any}|default({text}, true) ; {any}|default({text}, boolean=true) ; missing|default
{mapping}|dictsort ; {mapping}|dictsort(true) ; {mapping}|dictsort(reverse=true)
{scores}|dictsort(by='value') ; {scores}|dictsort(false, 'value', true) ; {any}|e ; {text}|escape
{text}|e|forceescape ; {text}|e|e ; {size}|filesizeformat ; {size}|filesizeformat(true)
{listed}|first ; {listed}|last ; {text}|first ; {text}|last ; {mapping}|first ; {mapping}|last
{numeral}|float ; {any}|float({number}) ; {numeral}|int ; {any}|int({count}) ; {numeral}|int(base=16)
'%s and %s'|format({any}, {text}) ; '%d %5.2f %03d'|format({integer}, {number}, {count})
'%(a)s'|format(a={text}) ; '%-6s|%x'|format({text}, {count})
{records}|groupby('name')|map('first')|list ; {records}|groupby('size')|map(attribute='list')|list
{text}|indent(0) ; {text}|indent ; {text}|indent({width}) ; {text}|indent({width}, true) ; {text}|indent({mark})
{text}|indent({width}, blank=true) ; {text}|indent(width={width}, first=true, blank=true)
{mapping}|items|list ; missing|items|list ; {listed}|join ; {listed}|join({mark}) ; {text}|join({mark})
{mapping}|join({mark}) ; {records}|join({mark}, attribute='name') ; {sized}|list ; missing|list
{any}|lower ; {any}|upper ; {texts}|map('upper')|list ; {texts}|map('replace', {mark}, {text})|list
{records}|map(attribute='name')|list ; {records}|map(attribute='other', default={text})|list
{numbers}|max ; {numbers}|min ; {texts}|max ; {texts}|min ; {texts}|max(case_sensitive=true)
{records}|max(attribute='size') ; {records}|min(attribute='name') ; {scores}|pprint
([{scores}, {numbers}] * 4)|pprint ; '%r %.2s 5%%'|format({any}, {text})
{listed}|reject|list ; {listed}|reject('string')|list ; {listed}|select|list
{numbers}|select('gt', {number})|list ; {texts}|select('in', {text})|list
{records}|rejectattr('size')|list ; {records}|rejectattr('name', 'equalto', {text})|list
{records}|selectattr('other', 'defined')|list ; {records}|selectattr('size', '>=', {count})|list
{any}|replace({mark}, {text}) ; {text}|replace({mark}, {text2}, {count}) ; {text}|reverse
{listed}|reverse|list ; {number}|round ; {number}|round({count}) ; {number}|round({count}, 'floor')
{number}|round(method='ceil') ; {any}|safe ; {texts}|slice({count})|list
{texts}|slice({count}, {text})|list ; {texts}|sort ; {numbers}|sort(reverse=true) ; {texts}|sort(true)
{texts}|sort(case_sensitive=true) ; {records}|sort(attribute='name') ; {mapping}|sort
{records}|sort(attribute='size,name') ; {any}|string ; {text}|striptags ; {numbers}|sum
{records}|sum(attribute='size') ; {numbers}|sum(start={count}) ; {text}|title ; {any}|tojson
{any}|tojson(indent={count}) ; {any}|tojson(ensure_ascii=true, sort_keys=true) ; {any}|trim
{text}|trim({mark}) ; {text}|truncate({width}) ; {text}|truncate({width}, true, {mark}, 0)
{texts}|unique|list ; {texts}|unique(true)|list ; {numbers}|unique|list
{records}|unique(attribute='name')|list ; {text}|urlencode ; {scores}|urlencode ; {text}|wordcount
{text}|wordwrap({width}) ; {text}|wordwrap({width}, false, {mark}) ; {scores}|xmlattr
"""
OTHER_FORMS = """
{any} ; {plain} ~ {plain2} ; {text} + {text2} ; {text} * {count} ; {any} == {any2} ; {mark} in {text}
{text} in {mapping} ; {text}[{integer}:] ; {listed}[:{integer}] ; {listed}[::-1] ; not {any}
{integer} // {integer2} ; {integer} % {integer2} ; {number} / {integer} ; {number} + {number2}
'{} {}'.format({plain}, {text})
{any} is string ; {any} is number ; {any} is integer ; {any} is float ; {any} is boolean
{any} is mapping ; {any} is iterable ; {any} is sequence ; {any} is none ; {any} is true
{text} is lower ; {text} is upper ; {integer} is odd ; {integer} is divisibleby({count})
{text} + {text2}|tojson
{text}.strip() ; {text}.lstrip() ; {text}.rstrip() ; {text}.strip({mark}) ; {text}.lstrip({mark})
{text}.split() ; {text}.split({mark}) ; {text}.split({mark}, {count}) ; {text}.split(none, {count})
{text}.rsplit({mark}, {count}) ; {text}.splitlines() ; {text}.splitlines(true) ; {text}.title()
{text}.capitalize() ; {text}.lower() ; {text}.upper() ; {text}.count({mark}) ; {text}.find({mark})
{text}.replace({mark}, {text2}) ; {text}.startswith({mark}) ; {text}.endswith(({mark}, {mark2}))
{text}.isalnum() ; {text}.isalpha() ; {text}.isdigit() ; {text}.isspace() ; {text}.islower()
{text}.isupper() ; {mark}.join({texts}) ; {mapping}.get({text}, {any}) ; {mapping}.keys()|list
{mapping}.values()|list ; {mapping}.items()|list
"""

dice = random.Random(0)
PIECES = [
    "a",
    "B",
    "ab",
    "Cd",
    "it's",
    "x-y",
    "so-so",
    "é",
    "日本",
    "😀",
    "7",
    " ",
    " ",
    "  ",
    "\n",
    "\n",
    "\t",
]
PIECES += ["\r\n", "\u00a0", "\u2028", "\x1f", '"', "\\", "<b>", "&amp;", "(", "/", ",", "_"]


def several(make):
    return [make() for _ in range(dice.randrange(5))]


def text():
    return "".join(dice.choices(PIECES, k=dice.choice([0, 1, 2, 4, 9])))


def integer():
    return dice.randint(-7, 12)


def number():
    return dice.choice([integer(), integer() / 4, integer() / 10, 1e-7, 2.5e21, 1234.5678])


def anything(depth=2):
    kinds = [text, text, number, lambda: dice.choice([None, True, False])]
    if depth > 0:
        kinds += [lambda: several(lambda: anything(depth - 1)), lambda: mapping(depth - 1)]
    return dice.choice(kinds)()


def mapping(depth=1):
    return dict(several(lambda: (text(), anything(depth))))


def record():
    return {"name": dice.choice(["a", "A", "b", ""]), "size": dice.randrange(3)}


KINDS = {
    "any": anything,
    "count": lambda: dice.randint(1, 3),
    "integer": integer,
    "listed": lambda: several(anything),
    "mapping": mapping,
    "mark": lambda: dice.choice(["a", "ab", " ", "\n", ",", "é"]),
    "number": number,
    "numbers": lambda: several(number),
    "numeral": lambda: dice.choice([number(), str(number()), f" {integer()}\n", "1_0", text()]),
    "plain": lambda: dice.choice([text(), integer(), integer() / 4, None, True, [integer()]]),
    "records": lambda: several(record),
    "scores": lambda: dict(several(lambda: (dice.choice("abAB"), integer()))),
    "size": lambda: dice.choice([1, 999, 1024, 1_500_000, 10**13]),
    "sized": lambda: dice.choice([text, mapping, lambda: several(anything)])(),
    "text": text,
    "texts": lambda: several(text),
    "width": lambda: dice.randint(1, 12),
}
VARIABLE = re.compile(r"\{(([a-z]+)2?)\}")


def cases_of(form):
    source = "{{ " + VARIABLE.sub(r"\1", form) + " }}"
    template = _compile_jinja_template(source)
    cases = []
    for _ in range(CASES_PER_FORM):
        variables = {name: KINDS[kind]() for name, kind in VARIABLE.findall(form)}
        try:
            cases.append([source, variables, template.render(variables)])
        except Exception:
            continue
    assert cases, f"Jinja always fails on {form}"
    return cases


assert set(FILTERS) - set(re.findall(r"\|(\w+)", FILTER_FORMS)) == UNCHECKED_FILTERS
forms = re.split(r" ; |\n", FILTER_FORMS.strip() + OTHER_FORMS.rstrip())
print(json.dumps([case for form in forms for case in cases_of(form)]))
