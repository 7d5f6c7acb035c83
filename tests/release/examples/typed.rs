//! Gets an answer as a Rust value, by holding the model to a JSON schema.

use mlxcel::{Chat, GenerateOptions, Message, Model};
use serde::Deserialize;
use serde_json::json;

#[derive(Deserialize)]
struct Capital {
    country: String,
    capital: String,
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let model = Model::load("HuggingFaceTB/SmolLM2-135M-Instruct")?;
    let name = json!({"type": "string", "maxLength": 40});
    let mut options = GenerateOptions::default();
    options.json_schema = Some(json!({
        "type": "object",
        "properties": {"country": name, "capital": name},
        "required": ["country", "capital"],
        "additionalProperties": false,
    }));
    let chat = Chat::new([Message::user("What is the capital of France? Answer in JSON.")]);
    let answer: Capital = serde_json::from_str(&model.generate(chat, &options)?.finish()?.text)?;
    println!("{}: {}", answer.country, answer.capital);
    Ok(())
}
