//! Tells a template's own roles from slips of the pen.

use std::collections::BTreeSet;

use mlxcel_base::{Error, Result};

use crate::chat::Chat;
use crate::chat::message::{Message, Role};
use crate::chat::probe::{FIRST, Prober, Profile, answer, question};
use crate::chat::template::Renderer;

/// Roles that models have been trained with, though their templates print any role alike.
const TRAINED_ROLES: [&str; 8] = [
    "context",
    "control",
    "document",
    "documents",
    "environment",
    "ipython",
    "observation",
    "tool_results",
];
const NO_ROLE: &str = "probe0role";
/// Each costs several renderings.
const MAX_OWN_ROLES: usize = 16;

pub(crate) fn check_roles(chat: &Chat, renderer: Renderer, profile: &Profile) -> Result<()> {
    if !profile.shows_turns {
        return Ok(());
    }
    let offers_tool = chat.tools.is_some();
    let prober = Prober { renderer, form: &profile.form, variables: &chat.variables, offers_tool };
    let mut checked = BTreeSet::new();
    for message in &chat.messages {
        if let Role::Other(name) = &message.role
            && checked.insert(name)
            && (checked.len() > MAX_OWN_ROLES || !is_own(prober, message))
        {
            let name: String = name.chars().take(40).collect();
            return Err(Error::input(format!(
                "a message has the role `{name}`, which this model's chat template does not know; \
                 use `system`, `user`, `assistant` or `tool`"
            )));
        }
    }
    Ok(())
}

/// Whether the template shows the role of `message`, and does more with it than print its name.
fn is_own(prober: Prober, message: &Message) -> bool {
    let name = message.role();
    let render = |role: &str, place: usize| {
        let mut probe = Message::new(Role::Other(role.into()), FIRST.into());
        probe.fields.clone_from(&message.fields);
        let mut messages = vec![question(), answer()];
        messages.truncate(place.max(1));
        messages.insert(place, probe);
        prober.render(messages).to_lowercase()
    };
    (0..3).any(|place| {
        let rendered = render(name, place);
        rendered.contains(FIRST)
            && (TRAINED_ROLES.contains(&name)
                || rendered != render(NO_ROLE, place).replace(NO_ROLE, &name.to_lowercase()))
    })
}
