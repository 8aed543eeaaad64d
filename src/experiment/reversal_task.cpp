#include "backend/philox.hpp"
#include "experiment/task.hpp"

namespace deepnorm {
namespace {

class ReversalTask final : public Task {
 public:
  explicit ReversalTask(const Simulation& s)
      : arch_(s.model.arch()), sequences_(s.batch), length_(s.sequence_length) {}

  [[nodiscard]] Batch batch(std::uint64_t key, std::int64_t step) const override {
    Batch batch;
    std::vector<int> source(length_);
    for (std::int64_t sequence = 0; sequence < sequences_; ++sequence) {
      for (std::int64_t i = 0; i < length_; ++i) {
        source[i] = static_cast<int>(philox::uniform_index(key, static_cast<std::uint32_t>(step),
                                                           sequence * length_ + i, task_symbols));
      }
      std::vector<int>& reader =
          batch.inputs[arch_ == Arch::decoder ? Side::decoder : Side::encoder];
      reader.insert(reader.end(), source.begin(), source.end());
      if (arch_ == Arch::decoder)
        batch.answers.insert(batch.answers.end(), length_, Batch::unscored);
      batch.answers.insert(batch.answers.end(), source.rbegin(), source.rend());
      if (arch_ == Arch::encoder) continue;
      std::vector<int>& prompt = batch.inputs[Side::decoder];
      prompt.push_back(task_symbols);
      prompt.insert(prompt.end(), source.rbegin(), source.rend() - 1);
    }
    return batch;
  }

 private:
  Arch arch_;
  std::int64_t sequences_;
  std::int64_t length_;
};

}  // namespace

std::unique_ptr<Task> reversal_task(const Simulation& simulation) {
  return std::make_unique<ReversalTask>(simulation);
}

}  // namespace deepnorm
