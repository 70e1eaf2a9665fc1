//! Secrets as they turn up, and the code that only looks like them. `§` stands for the secret in each text.

use gradtape_recorder::secrets::Context::{self, Code, Prose};
use gradtape_recorder::secrets::blank;
use xxhash_rust::xxh3::xxh3_64_with_seed;

const LETTERS: &str = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789";

/// Made here, so that no scanner takes this file for a leak.
fn random(alphabet: &str, length: u64, seed: u64) -> String {
    let pick = |at: u64| xxh3_64_with_seed(&at.to_le_bytes(), seed) as usize % alphabet.len();
    (0..length).map(|at| char::from(alphabet.as_bytes()[pick(at)])).collect()
}

#[track_caller]
fn assert_blanked(template: &str, secret: &str, context: Context) {
    let text = template.replace('§', secret);
    let blanked = blank(&text, context).unwrap_or(text);
    let ends = [&secret[secret.len() / 2..][..3], &secret[secret.len() - 4..]];
    assert!(blanked.contains("***") && !ends.iter().any(|end| blanked.contains(end)), "{template}: {blanked}");
    assert_eq!(blank(&blanked, context).unwrap_or(blanked.clone()), blanked);
}

#[test]
fn a_key_is_known_by_its_shape_wherever_it_stands() {
    let letters = |length| random(LETTERS, length, length);
    let prefixed =
        ["sk-", "sk-proj-", "sk-ant-api03-", "hf_", "ghp_", "github_pat_", "xoxb-", "glpat-", "AIza", "gsk_"];
    let others = [
        format!("AKIA{}", letters(16).to_uppercase()),
        format!("eyJ{}.eyJ{}.{}", letters(17), letters(30), letters(43)),
        random("0123456789abcdef", 40, 1),
        format!("{}/{}+{}", letters(13), letters(18), letters(7)),
    ];
    for secret in prefixed.map(|prefix| prefix.to_owned() + &letters(34)).iter().chain(&others) {
        for template in ["§", "login failed for § at step 3", "train.py --x § --y=§", "bad: '§'."] {
            assert_blanked(template, secret, Prose);
        }
        assert_blanked("main(\"§\")  # was §", secret, Code);
    }
    let pem = "-----BEGIN RSA PRIVATE KEY-----\nabc\n§\n-----END RSA PRIVATE KEY-----";
    assert_blanked(pem, "zzzzqqqq", Prose);
    assert_blanked("main('sk-§')", "live4567", Code);
}

#[test]
fn nearly_any_random_key_is_blanked() {
    let missed = (0..1000).filter(|&seed| blank(&random(LETTERS, 40, seed), Prose).is_none()).count();
    assert!(missed <= 20, "{missed}");
}

#[test]
fn a_value_is_known_by_its_name() {
    let prose = [
        "train.py --api-key § --lr 3",
        "train.py --hf_token=§",
        "train.py --token §",
        "train.py '--password=open §' x",
        "train.py --db-password 'open §'",
        "train.py wandb.api_key=§ +trainer.secret=§",
        "WANDB_API_KEY=§ PGPASSWORD=§",
        "token=§",
        "key=lr,token=§",
        "password: \"§\"",
        "password: §",
        "Invalid API key: §.",
        "{'accessToken': '§', 'step': 3}",
        r#"{"body": "{\"client_secret\": \"§\"}"}"#,
        "Authorization: Bearer §",
        "authorization: Basic §",
        "curl -u kim:§ x",
        "postgres://kim:§@db/x",
        "https://kim:a/b@§@host/x",
        "https://§@github.com/a/b",
        "403 for url: https://bucket.example/w.pt?X-Amz-Date=1&x=§",
        "https://example.org/cb#access_token=§",
        "https://hooks.slack.com/services/T0/B0/§",
    ];
    let code = [
        "main(api_key=\"§\")",
        "login(token='§'); loss = model(x)",
        "os.environ[\"HF_TOKEN\"] = \"§\"",
        "key = os.environ.get(\"OPENAI_API_KEY\", \"§\")",
        "parser.add_argument(\"--api-key\", type=str, default=\"§\")",
        "run([\"upload\", \"--password\", \"§\"])",
        "def train(secret: str = \"§\"):",
        "let api_key: &str = \"§\";",
        "get(url, headers={\"Authorization\": f\"Bearer §\"})",
        "x = load(\"s3://b/k?versionId=§\").log()",
        "connect(\"host=db password=§\")",
        "y = x.log()  # password: §",
        "let y = x.log()?; // token=§",
    ];
    prose.iter().for_each(|template| assert_blanked(template, "hunter2zq", Prose));
    code.iter().for_each(|template| assert_blanked(template, "hunter2zq", Code));
    assert_blanked("wandb.login(key=\"§\")", "k3j4h5g6f7d8", Code);
    assert_eq!(
        blank("a --token hunter2 --lr 3 https://u:p@h/x?q=1", Prose).unwrap(),
        "a --token *** --lr 3 https://***@h/x?***"
    );
}

#[test]
fn ordinary_training_code_stays_readable() {
    let code = [
        "token = tokens[i]",
        "key = self.key(x)",
        "query, key, value = qkv.split(3)",
        "out = attention(query=query, key=key_states_2d_v2, value=value)",
        "model.generate(ids, pad_token_id=0, eos_token=\"</s>\", max_new_tokens=512)",
        "Tokenizer(pad_token='[PAD]', unk_token=\"unknown\", mask_token='<mask>')",
        "login(token=os.environ[\"HF_TOKEN\"], password=args.password, api_key=api_key)",
        "from_pretrained(name, use_auth_token=True, token=None)",
        "rows = sorted(rows, key=lambda row: row[\"token\"])",
        "batch = collate(rows, key=\"input_ids\", sort_key='layer1_conv2.weight')",
        "headers = {\"Authorization\": token}",
        "print(f\"token: {token} key={key} password={password}\")",
        "hf_tokenizer = hf_hub_download(hf_modelconfiguration)",
        "scores = mask-offset1 + sk-offset",
        "for name in (\"key\", \"value\", \"token\", \"position\"):",
        "x = n // key_size; secret = x",
        "if token == \"hello\": pass",
        "model = Wav2Vec2ConformerForAudioFrameClassification(config)",
        "load(name, revision=\"0123456789abcdef0123456789abcdef01234567\")",
    ];
    let prose = [
        "train.py --max-tokens 512 --pad-token 0 --text-key caption --tokenizer gpt2 --use-auth-token --lr 3e-4",
        "train.py --model Qwen/Qwen2-VL-7B-Instruct-GPTQ-Int4 --eos_token '</s>' --num-passes 3",
        "Missing key(s) in state_dict: \"encoder.layers.0.self_attn.key.weight\". Unexpected key: layers.10.bias",
        "token: 50257 is out of range, forward pass: 3, tokens=1048576",
        "/home/kim/.cache/huggingface/modules/0123456789abcdef0123456789abcdef01234567/modeling_hf_llama2.py",
        "See https://pytorch.org/docs/stable/notes/cuda.html#environment-variables, or hf://datasets/a/b@main",
        "Linux-5.15.0-1051-aws-x86_64-with-glibc2.31",
        "ScaledDotProductFlashAttentionForCpuBackward0",
        "base_model.model.transformer.h.11.attn.c_attn.lora_A.default.weight",
    ];
    assert_eq!(Vec::from_iter(code.iter().filter_map(|text| blank(text, Code))), [""; 0]);
    assert_eq!(Vec::from_iter(prose.iter().filter_map(|text| blank(text, Prose))), [""; 0]);
}
