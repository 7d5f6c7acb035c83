//! Samples two answers to each of some questions at once, with their log-probabilities.

use mlxcel::{BatchRequest, Chat, GenerateOptions, Message, Model};

fn main() -> mlxcel::Result<()> {
    let model = Model::load("HuggingFaceTB/SmolLM2-135M-Instruct")?;
    let mut options = GenerateOptions::default();
    options.max_tokens = Some(16);
    options.logprobs = true;
    options.sampling.temperature = 0.7;
    options.sampling.seed = Some(1);
    let requests = ["Name a colour.", "Name a river.", "Name a planet."].map(|question| {
        let mut request = BatchRequest::new(Chat::new([Message::user(question)]), options.clone());
        request.samples = 2;
        request
    });
    for samples in model.generate_batch(requests) {
        for sample in samples? {
            println!("{:8.2}  {:?}", sample.logprobs.iter().flatten().sum::<f32>(), sample.text);
        }
    }
    Ok(())
}
