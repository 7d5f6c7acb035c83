//! Tells a template's extra roles from typing mistakes.

use std::collections::BTreeSet;

use mlxcel_base::{Error, Result};

use crate::chat::Chat;
use crate::chat::message::{Message, Role};
use crate::chat::probe::{FIRST, Prober, TemplateProfile, answer, question};
use crate::chat::template::ChatTemplate;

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
/// A role that no template knows.
const NO_ROLE: &str = "probe0role";
/// The most unusual roles in one chat, since checking each takes several renderings.
const MAX_EXTRA_ROLES: usize = 16;

/// Refuses a message whose role is not a standard one, unless the template knows that role.
pub(crate) fn check_roles(
    chat: &Chat,
    template: ChatTemplate,
    profile: &TemplateProfile,
) -> Result<()> {
    if !profile.shows_turns {
        return Ok(());
    }
    let offers_tool = chat.tools.is_some();
    let prober = Prober { template, form: &profile.form, variables: &chat.variables, offers_tool };
    let mut checked = BTreeSet::new();
    for message in &chat.messages {
        if let Role::Other(name) = &message.role
            && checked.insert(name)
            && (checked.len() > MAX_EXTRA_ROLES || !is_known(prober, message))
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
fn is_known(prober: Prober, message: &Message) -> bool {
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
