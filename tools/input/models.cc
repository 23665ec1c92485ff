#include "tools/input/models.h"

#include <array>

#include "absl/strings/ascii.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"

namespace fusecomm::tools {
namespace {

struct Builder {
  void Weight(const std::string& module, size_t count) {
    tensors.push_back({module + ".weight", count, dtype});
  }
  void Linear(const std::string& module, size_t inputs, size_t outputs) {
    Weight(module, inputs * outputs);
    tensors.push_back({module + ".bias", outputs, dtype});
  }
  void Norm(const std::string& module, size_t width) { Linear(module, 1, width); }

  DType dtype = DType::kFloat32;
  std::vector<Tensor> tensors;
};

std::vector<Tensor> Gpt2(int layers, size_t width) {
  constexpr size_t kVocabulary = 50257;
  constexpr size_t kPositions = 1024;
  Builder model;
  model.Weight("transformer.wte", kVocabulary * width);
  model.Weight("transformer.wpe", kPositions * width);
  for (int layer = 0; layer < layers; ++layer) {
    const std::string block = absl::StrCat("transformer.h.", layer, ".");
    model.Norm(block + "ln_1", width);
    model.Linear(block + "attn.c_attn", width, 3 * width);
    model.Linear(block + "attn.c_proj", width, width);
    model.Norm(block + "ln_2", width);
    model.Linear(block + "mlp.c_fc", width, 4 * width);
    model.Linear(block + "mlp.c_proj", 4 * width, width);
  }
  model.Norm("transformer.ln_f", width);
  return model.tensors;
}

std::vector<Tensor> BertBase() {
  constexpr int kLayers = 12;
  constexpr size_t kWidth = 768;
  constexpr size_t kVocabulary = 30522;
  constexpr size_t kPositions = 512;
  Builder model;
  model.Weight("embeddings.word_embeddings", kVocabulary * kWidth);
  model.Weight("embeddings.position_embeddings", kPositions * kWidth);
  model.Weight("embeddings.token_type_embeddings", 2 * kWidth);
  model.Norm("embeddings.LayerNorm", kWidth);
  for (int layer = 0; layer < kLayers; ++layer) {
    const std::string block = absl::StrCat("encoder.layer.", layer, ".");
    for (const char* projection : {"self.query", "self.key", "self.value", "output.dense"}) {
      model.Linear(block + "attention." + projection, kWidth, kWidth);
    }
    model.Norm(block + "attention.output.LayerNorm", kWidth);
    model.Linear(block + "intermediate.dense", kWidth, 4 * kWidth);
    model.Linear(block + "output.dense", 4 * kWidth, kWidth);
    model.Norm(block + "output.LayerNorm", kWidth);
  }
  model.Linear("pooler.dense", kWidth, kWidth);
  return model.tensors;
}

std::vector<Tensor> ResNet50() {
  constexpr std::array kBlocksAStage = {3, 4, 6, 3};
  constexpr size_t kClasses = 1000;
  Builder model;
  const auto convolve = [&](const std::string& conv, const std::string& norm, size_t inputs,
                            size_t outputs, size_t side) {
    model.Weight(conv, inputs * outputs * side * side);
    model.Norm(norm, outputs);
  };
  size_t channels = 64;
  convolve("conv1", "bn1", 3, channels, 7);
  for (size_t stage = 0; stage < kBlocksAStage.size(); ++stage) {
    const size_t width = size_t{64} << stage;
    for (int index = 0; index < kBlocksAStage[stage]; ++index) {
      const std::string block = absl::StrCat("layer", stage + 1, ".", index, ".");
      convolve(block + "conv1", block + "bn1", channels, width, 1);
      convolve(block + "conv2", block + "bn2", width, width, 3);
      convolve(block + "conv3", block + "bn3", width, 4 * width, 1);
      if (index == 0)
        convolve(block + "downsample.0", block + "downsample.1", channels, 4 * width, 1);
      channels = 4 * width;
    }
  }
  model.Linear("fc", channels, kClasses);
  return model.tensors;
}

std::vector<Tensor> Llama3() {
  constexpr int kLayers = 32;
  constexpr size_t kWidth = 4096;
  constexpr size_t kKeyWidth = 1024;
  constexpr size_t kHiddenWidth = 14336;
  constexpr size_t kVocabulary = 128256;
  Builder model{.dtype = DType::kBFloat16};
  model.Weight("model.embed_tokens", kVocabulary * kWidth);
  for (int layer = 0; layer < kLayers; ++layer) {
    const std::string block = absl::StrCat("model.layers.", layer, ".");
    model.Weight(block + "self_attn.q_proj", kWidth * kWidth);
    model.Weight(block + "self_attn.k_proj", kKeyWidth * kWidth);
    model.Weight(block + "self_attn.v_proj", kKeyWidth * kWidth);
    model.Weight(block + "self_attn.o_proj", kWidth * kWidth);
    for (const char* projection : {"mlp.gate_proj", "mlp.up_proj", "mlp.down_proj"}) {
      model.Weight(block + projection, kHiddenWidth * kWidth);
    }
    model.Weight(block + "input_layernorm", kWidth);
    model.Weight(block + "post_attention_layernorm", kWidth);
  }
  model.Weight("model.norm", kWidth);
  model.Weight("lm_head", kVocabulary * kWidth);
  return model.tensors;
}

struct Model {
  std::string_view name;
  std::vector<Tensor> (*tensors)();
};

constexpr auto kModels = std::to_array<Model>({
    {"gpt2-124m", [] { return Gpt2(12, 768); }},
    {"gpt2-345m", [] { return Gpt2(24, 1024); }},
    {"bert-base", BertBase},
    {"resnet50", ResNet50},
    {"llama3-8b", Llama3},
});

}  // namespace

std::string ModelNames() {
  return absl::StrJoin(kModels, ", ",
                       [](std::string* out, const Model& model) { out->append(model.name); });
}

absl::StatusOr<std::vector<Tensor>> ModelTensors(std::string_view name) {
  const auto plain = [](std::string_view text) {
    return absl::StrReplaceAll(absl::AsciiStrToLower(text), {{"-", ""}, {"_", ""}, {" ", ""}});
  };
  for (const Model& model : kModels) {
    if (plain(model.name) == plain(name)) return model.tensors();
  }
  return Invalid("there is no built-in model '", name, "'; use one of ", ModelNames(),
                 ", or --tensors FILE");
}

}  // namespace fusecomm::tools
