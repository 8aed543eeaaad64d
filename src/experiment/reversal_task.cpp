#include "experiment/reversal_task.hpp"

#include "backend/philox.hpp"
#include "deepnorm/training.hpp"

namespace deepnorm {

ReversalBatch reversal_batch(Arch arch, std::int64_t sequences, std::int64_t length,
                             std::uint64_t key, std::int64_t step) {
  ReversalBatch batch;
  std::vector<int> source(length);
  for (std::int64_t sequence = 0; sequence < sequences; ++sequence) {
    for (std::int64_t i = 0; i < length; ++i) {
      source[i] = static_cast<int>(philox::uniform_index(key, static_cast<std::uint32_t>(step),
                                                         sequence * length + i, task_symbols));
    }
    std::vector<int>& reader = batch.inputs[arch == Arch::decoder ? Side::decoder : Side::encoder];
    reader.insert(reader.end(), source.begin(), source.end());
    if (arch == Arch::decoder) batch.answers.insert(batch.answers.end(), length, batch.unscored);
    batch.answers.insert(batch.answers.end(), source.rbegin(), source.rend());
    if (arch == Arch::encoder) continue;
    std::vector<int>& prompt = batch.inputs[Side::decoder];
    prompt.push_back(task_symbols);
    prompt.insert(prompt.end(), source.rbegin(), source.rend() - 1);
  }
  return batch;
}

}  // namespace deepnorm
