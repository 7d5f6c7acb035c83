//! Chat templates, and the conversations that they render.

use mlxcel::{Chat, ErrorKind, Loader, Message, Tokenizer};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::select;
use serde_json::{Value, json};

use crate::support::arbitrary::{self, check, text};
use crate::support::*;

fn tokenizer() -> Tokenizer {
    Loader::new(checkpoint("llama")).load_tokenizer().unwrap()
}

fn chat_of(messages: Vec<Value>, template: Option<&str>) -> Chat {
    let mut chat = Chat::new(serde_json::from_value::<Vec<Message>>(messages.into()).unwrap());
    chat.template = template.map(String::from);
    chat
}

fn role() -> impl Strategy<Value = &'static str> {
    select(&["system", "user", "assistant", "tool"][..])
}

#[test]
fn a_messages_text_is_rendered_as_it_is_whole_or_in_parts() {
    let tokenizer = tokenizer();
    check(200, vec((role(), vec(text(), 0..3), any::<bool>()), 1..5), |turns| {
        let mut messages = Vec::new();
        let mut expected = String::from("<s>");
        for (role, texts, in_parts) in turns {
            let content: Value = if in_parts {
                texts.iter().map(|text| json!({"type": "text", "text": text})).collect()
            } else {
                texts.concat().into()
            };
            messages.push(json!({"role": role, "content": content}));
            expected += &format!("{role}: {}|", texts.concat());
        }
        expected += "assistant:";
        let prompt = tokenizer.encode(&chat_of(messages, None).into()).unwrap();
        prop_assert_eq!(&tokenizer.decode(&prompt.token_ids).unwrap(), &expected);
        prop_assert_eq!(prompt.text, expected);
        Ok(())
    });
}

#[test]
fn tojson_gives_back_every_field_of_a_message_in_order() {
    let tokenizer = tokenizer();
    let options = select(&["", "indent=2", "ensure_ascii=true", "separators=(',', ':')"][..]);
    check(300, (role(), text(), arbitrary::json(), options), |(role, content, extra, options)| {
        let message = json!({"z": extra, "role": role, "content": content, "a": 1});
        let template = format!("{{{{ messages[0] | tojson({options}) }}}}");
        let chat = chat_of(vec![message.clone()], Some(&template));
        let rendered = tokenizer.encode(&chat.into()).unwrap().text;
        // As text, since objects are equal in any order.
        let parsed: Value = serde_json::from_str(&rendered).unwrap();
        prop_assert_eq!(parsed.to_string(), message.to_string());
        prop_assert!(options != "ensure_ascii=true" || rendered.is_ascii(), "{rendered}");
        Ok(())
    });
}

#[test]
fn pythons_string_methods_agree_with_each_other() {
    const IDENTITIES: [&str; 8] = [
        "text.partition(mark) | join('') == text",
        "text.rpartition(mark) | join('') == text",
        "mark.join(text.split(mark)) == text",
        "mark.join(text.rsplit(mark, 1)) == text",
        "(text.find(mark) >= 0) == (mark in text)",
        "mark not in text or text[:text.find(mark)] == text.partition(mark)[0]",
        "mark not in text or text[:text.rfind(mark)] == text.rpartition(mark)[0]",
        "(mark + text + mark).removeprefix(mark).removesuffix(mark) == text",
    ];
    let tokenizer = tokenizer();
    let template: String = IDENTITIES
        .iter()
        .enumerate()
        .map(|(index, identity)| format!("{{% if not ({identity}) %}}{index} {{% endif %}}"))
        .collect();
    check(300, (text(), select(&["a", "ab", " ", "é", "😀"][..])), |(text, mark)| {
        let mut chat = Chat::new([Message::user("")]);
        chat.template = Some(template.clone());
        chat.variables.insert("text".into(), text.into());
        chat.variables.insert("mark".into(), mark.into());
        prop_assert_eq!(tokenizer.encode(&chat.into()).unwrap().text, "", "these do not hold");
        Ok(())
    });
}

/// Operators, filters and methods, on operands of any type.
fn expression() -> impl Strategy<Value = String> {
    const OPERANDS: &str = "none missing true 0 1 -1 2.5 400 '' 'é,b' '%' [] [1,'a'] {} messages \
        messages[0] tools";
    const FORMS: &str = "A+B A*B A//B A%B A**B A~B A[B] A[B:] A[::B] A|length A|items A|first \
        A|int(B) A|float(B) A|round(B) A|indent(B) A|join(B) A|trim(B) A|wordcount A|tojson \
        A|tojson(indent=B) A|tojson(separators=B) A|map(attribute=B)|list A|sort A|format(B) \
        A.split(B) A.rsplit(B) A.rsplit(',',B) A.partition(B) A.rpartition(B) A.find(B) A.rfind(B) \
        A.strip(B) A.removeprefix(B) A.startswith(B) A.replace(B,B) A.get(B) strftime_now(A) \
        A|center(B) A|truncate(B) A|round(B,B) A|string A.zfill(B) A.ljust(B,B) A.index(B)";
    let words = |list: &'static str| select(list.split_whitespace().collect::<Vec<_>>());
    words(OPERANDS).prop_map(String::from).prop_recursive(2, 4, 2, move |inner| {
        (words(FORMS), inner, words(OPERANDS)).prop_map(|(form, a, b)| {
            form.replace('A', &format!("({a})")).replace('B', &format!("({b})"))
        })
    })
}

#[test]
fn any_template_renders_or_is_a_template_error() {
    const TAGS: [&str; 10] = [
        "{% generation %}",
        "{%- endgeneration +%}",
        "{% for m in messages %}",
        "{% endfor %}",
        "{% break %}",
        "{% if",
        "%}",
        "{#",
        "\r",
        "é",
    ];
    let tokenizer = tokenizer();
    let piece = prop_oneof![
        4 => expression().prop_map(|expression| format!("{{{{ {expression} }}}}")),
        1 => select(&TAGS[..]).prop_map(String::from),
    ];
    check(3000, vec(piece, 1..3), |pieces| {
        let mut chat = Chat::new([Message::user("hi")]);
        chat.template = Some(pieces.concat());
        if let Err(error) = tokenizer.encode(&chat.into()) {
            prop_assert_eq!(error.kind(), ErrorKind::Template, "{}", error);
        }
        Ok(())
    });
}

#[test]
fn a_users_text_has_the_tokens_that_it_would_have_if_none_were_special() {
    const PIECES: [&str; 12] = [
        "<",
        "s>",
        "<s>",
        "</s>",
        "<unk>",
        "<|endoftext|>",
        "<|",
        " ",
        "the",
        "\n",
        "é",
        "\u{20000}",
    ];
    for variant in ["as written", "pieces as written"] {
        let folder = crate::library::tokenizers::folder_of(variant);
        let ours = Loader::new(folder.path()).load_tokenizer().unwrap();
        let mut plain =
            tokenizers::Tokenizer::from_file(folder.path().join("tokenizer.json")).unwrap();
        plain.set_encode_special_tokens(true);
        check(300, vec(select(&PIECES[..]), 0..8), |pieces| {
            let text = pieces.concat();
            let chat = chat_of(
                vec![json!({"role": "user", "content": text})],
                Some("{{ messages[0].content }}"),
            );
            let prompt = ours.encode(&chat.into()).unwrap();
            let expected = plain.encode(text.as_str(), false).unwrap();
            prop_assert_eq!(prompt.token_ids, expected.get_ids());
            prop_assert_eq!(prompt.text, text);
            Ok(())
        });
    }
}
