"""Print how transformers renders each conversation with each template, by their files' stems.

render_templates.py TOKENIZER_FOLDER TEMPLATE_FOLDER CONVERSATION_FOLDER
"""

import json
import sys
from pathlib import Path

from jinja2 import TemplateError
from transformers import AutoTokenizer

model, templates, conversations = map(Path, sys.argv[1:])
tokenizer = AutoTokenizer.from_pretrained(model)


def render(template, conversation):
    chat = json.loads(conversation.read_text())
    continues = chat.get("continue_final_message", False)
    try:
        return tokenizer.apply_chat_template(
            chat["messages"],
            tools=chat.get("tools"),
            chat_template=template.read_text(),
            tokenize=False,
            add_generation_prompt=not continues,
            continue_final_message=continues,
            **chat.get("chat_template_kwargs", {}),
        )
    except Exception as error:
        # Only a template's own refusals have a wording to keep.
        return {"error": str(error)} if type(error) is TemplateError else None


chats = [file for file in sorted(conversations.glob("*.json")) if file.stem != "expected"]
rendered = {
    template.stem: {chat.stem: render(template, chat) for chat in chats}
    for template in sorted(templates.glob("*.jinja"))
}
print(json.dumps(rendered))
