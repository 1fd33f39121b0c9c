//! Selects the files to download from the listing of a repository or a bucket.

use std::collections::BTreeMap;

use llmgw_fleet::remote::{Remote, is_confined};

use super::{Checksum, Layout};

pub const MAX_FILES: usize = 10_000;
/// No engine of ours reads these, and repositories often have the whole model in several of them.
const UNUSED_EXTENSIONS: [&str; 9] = ["onnx", "onnx_data", "h5", "msgpack", "ot", "tflite", "mlmodel", "gguf", "ckpt"];
const UNUSED_FOLDERS: [&str; 6] = ["original", "onnx", "openvino", "coreml", "metal", "runs"];
const TRAINING: [&str; 6] = ["checkpoint-", "global_step", "optimizer.", "scheduler.", "rng_state", "training_args."];
const PICKLES: [&str; 3] = ["bin", "pt", "pth"];

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct File {
    /// The file's path in the repository or the bucket.
    pub path: String,
    pub size: u64,
    pub checksum: Checksum,
    /// S3's ETag, by which a change during the download is noticed.
    pub tag: Option<String>,
}

#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum ListingError {
    #[error("it lists a file named {0:?}, which would land outside its folder in the cache")]
    Escapes(String),
    #[error("it lists the file {0:?} twice, or also as a folder")]
    Clashes(String),
    #[error("{0:?} has only {1} of its {2} parts beside it; is the upload complete?")]
    Incomplete(String, usize, usize),
    #[error("it has no such file or folder")]
    Empty,
    #[error("it has only GGUF files, so the source must name one, such as {0:?}")]
    OnlyGguf(String),
}

/// The files to download, each with its path in the cache's entry.
pub fn select(remote: &Remote, listing: Vec<File>) -> Result<Vec<(String, File)>, ListingError> {
    let excerpt = |path: &str| path.chars().take(200).collect::<String>();
    if let Some(file) = listing.iter().find(|file| !is_confined(&file.path)) {
        return Err(ListingError::Escapes(excerpt(&file.path)));
    }
    let folder =
        remote.path().strip_suffix(remote.file().unwrap_or_default()).unwrap_or_default().trim_end_matches('/');
    let folder = if folder.is_empty() { String::new() } else { format!("{folder}/") };
    let below = |file: File| Some((file.path.strip_prefix(&folder)?.to_owned(), file));
    let mut files = Vec::from_iter(listing.into_iter().filter_map(below));
    files.sort_by(|a, b| a.0.cmp(&b.0));
    let has = |name: &str| files.binary_search_by(|(other, _)| other.as_str().cmp(name)).is_ok();
    let twice = files.array_windows().find(|[a, b]| a.0 == b.0).map(|[a, _]| a);
    let in_a_file = || files.iter().find(|(name, _)| name.match_indices('/').any(|(end, _)| has(&name[..end])));
    if let Some((name, _)) = twice.or_else(in_a_file) {
        return Err(ListingError::Clashes(excerpt(name)));
    }

    if let Some(wanted) = remote.file() {
        let is_there = has(wanted);
        files.retain(|(name, _)| is_there && split_file_key(name) == split_file_key(wanted));
    } else {
        let gguf = files.iter().find(|(name, _)| extension(name) == "gguf").map(|(_, file)| excerpt(&file.path));
        let has_safetensors = files.iter().any(|(name, _)| extension(name) == "safetensors" && !name.contains('/'));
        files.retain(|(name, _)| {
            let is_spare = has_safetensors
                && PICKLES.contains(&extension(name))
                && ["pytorch_model", "consolidated"].iter().any(|stem| name.starts_with(stem));
            let is_aside =
                name.starts_with('.') || extension(name) == "md" || TRAINING.iter().any(|stem| name.starts_with(stem));
            let is_foreign = name.split_once('/').is_some_and(|(top, _)| UNUSED_FOLDERS.contains(&top));
            !is_spare && !is_aside && !is_foreign && !UNUSED_EXTENSIONS.contains(&extension(name))
        });
        let has_weights = has_safetensors || files.iter().any(|(name, _)| PICKLES.contains(&extension(name)));
        if let Some(example) = gguf
            && !has_weights
        {
            return Err(ListingError::OnlyGguf(example));
        }
    }
    let mut parts = BTreeMap::<_, (&str, usize)>::new();
    for (name, _) in &files {
        let (_, found) = parts.entry(split_file_key(name)).or_insert((name, 0));
        *found += 1;
    }
    for ((_, end), (name, found)) in parts {
        // Some publishers count their parts from 0, and then have one more.
        if let Some(count) = end.split('.').next().and_then(|count| count.parse().ok()).filter(|count| found < *count) {
            return Err(ListingError::Incomplete(excerpt(name), found, count));
        }
    }
    if files.is_empty() { Err(ListingError::Empty) } else { Ok(files) }
}

/// Removes the weights in the other layout, if both layouts are there. Returns the layout that was removed.
pub fn keep_one_layout(files: &mut Vec<(String, File)>, layout: Layout) -> Option<Layout> {
    let has = |name: &str| files.iter().any(|(own, _)| own == name);
    let has_weights = |layout| {
        files.iter().any(|(name, _)| Layout::of_file(name) == Some(layout) && extension(name) == "safetensors")
    };
    // An engine cannot load a layout without its configuration file.
    let is_loadable = has(if layout == Layout::Shards { "config.json" } else { "params.json" });
    if !is_loadable || !has_weights(layout) || !has_weights(layout.other()) {
        return None;
    }
    files.retain(|(name, _)| Layout::of_file(name) != Some(layout.other()));
    Some(layout.other())
}

/// Keeps only this layout's weights, for a cache entry that already has the other files.
pub fn keep_only(files: &mut Vec<(String, File)>, layout: Layout) {
    files.retain(|(name, _)| Layout::of_file(name) == Some(layout));
}

fn extension(name: &str) -> &str {
    name.rsplit_once('.').map_or("", |(_, extension)| extension)
}

/// The same for all parts of a split file, which are named as in `model-00001-of-00003.gguf`.
fn split_file_key(name: &str) -> (&str, &str) {
    let split = name.rsplit_once("-of-").and_then(|(start, count)| Some((start.rsplit_once('-')?, count)));
    split.filter(|((_, part), _)| part.parse::<u32>().is_ok()).map_or((name, ""), |((stem, _), count)| (stem, count))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn chosen(source: &str, listing: &str) -> Result<String, ListingError> {
        let file = |path: &str| File { path: path.into(), size: 1, checksum: Checksum::None, tag: None };
        let files = select(&source.parse().unwrap(), listing.split(' ').map(file).collect())?;
        Ok(Vec::from_iter(files.into_iter().map(|(name, _)| name)).join(" "))
    }

    #[test]
    fn only_one_format_of_the_weights_is_downloaded() {
        let all =
            "config.json m.safetensors pytorch_model.bin tf_model.h5 original/c.pth 1_Pooling/config.json head.pt";
        assert_eq!(chosen("hf://a/b", all).unwrap(), "1_Pooling/config.json config.json head.pt m.safetensors");
        assert_eq!(chosen("s3://b/x", "x/pytorch_model.bin x2/m.safetensors").unwrap(), "pytorch_model.bin");
        let parts = "q4/m-00001-of-00002.gguf q4/m-00002-of-00002.gguf q4/n-00001-of-00002.gguf m.gguf";
        let whole = chosen("hf://a/b/q4/m-00001-of-00002.gguf", parts);
        assert_eq!(whole.unwrap(), "m-00001-of-00002.gguf m-00002-of-00002.gguf");
        let half =
            chosen("s3://b", "config.json m-00001-of-00002.safetensors checkpoint-5/m-00002-of-00002.safetensors");
        assert_eq!(half, Err(ListingError::Incomplete("m-00001-of-00002.safetensors".into(), 1, 2)));
        assert_eq!(chosen("hf://a/b/m.gguf", parts).unwrap(), "m.gguf");
        assert_eq!(chosen("hf://a/b/x.gguf", parts), Err(ListingError::Empty));
        assert_eq!(chosen("hf://a/b", parts), Err(ListingError::OnlyGguf("m.gguf".into())));
    }

    #[test]
    fn a_listing_with_an_escaping_or_clashing_path_is_rejected() {
        for name in ["../x", "a/../../x", "/etc/x", "a//b", "a\\b", "a\nb", ""] {
            assert_eq!(chosen("hf://a/b", &format!("m.safetensors {name}")), Err(ListingError::Escapes(name.into())));
        }
        assert_eq!(chosen("hf://a/b", "a a.b a/b"), Err(ListingError::Clashes("a/b".into())));
        assert_eq!(chosen("hf://a/b", "a a"), Err(ListingError::Clashes("a".into())));
    }
}
