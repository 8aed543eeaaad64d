#include "experiment/task.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <numeric>

#include "backend/philox.hpp"
#include "deepnorm/error.hpp"
#include "formats/files.hpp"
#include "support/text.hpp"

namespace deepnorm {
namespace {

/// With these, the held-out loss is within about 1% of chance's on the same tokens.
constexpr std::int64_t held_out_tokens = 8192;
/// An encoder is scored on this share of each sequence, as BERT is.
constexpr double masked_share = 0.15;
constexpr std::int64_t max_text_pieces = 250;
constexpr std::int64_t max_text_piece_bytes = 65'536;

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

/// Pieces of equal length, spread evenly over a file of any bytes. Every tenth is held out.
struct TextSample {
  std::int64_t file_bytes = 0;
  std::vector<std::string> training{};
  std::vector<std::string> held_out{};
};

/// Throws InputError if the file cannot be read in pieces, or has under `least_bytes`.
TextSample sample_text(const std::string& path, std::int64_t least_bytes) {
  if (is_stream(path) && !std::filesystem::is_directory(path)) {
    throw InputError(in_quotes(path) +
                     " is a pipe or a device, and cannot be sampled. Save it to a file.");
  }
  std::error_code error;
  const auto size = static_cast<std::int64_t>(std::filesystem::file_size(path, error));
  if (error) refuse_file("read", path, error.value());
  if (size < least_bytes) {
    if (size > 0) require_contents(path, "?" + read_file(path, least_bytes));
    throw InputError(
        fmt::format("{} has {}, and training on it takes at least {}. Give a longer file.",
                    in_quotes(path), counted(size, "byte"), least_bytes));
  }
  constexpr std::int64_t one_in = 10;
  // Several held-out pieces, so that they do not all come from the file's end.
  const std::int64_t rounds = std::max((size - 1) / (one_in * max_text_piece_bytes) + 1,
                                       std::min<std::int64_t>(5, size / least_bytes));
  const std::int64_t pieces = std::min(max_text_pieces, one_in * rounds);
  TextSample sample{.file_bytes = size};
  std::ifstream file(path, std::ios::binary);
  for (std::int64_t i = 0; i < pieces; ++i) {
    std::string piece(std::min(size / pieces, max_text_piece_bytes), '\0');
    if (!file.seekg(size / pieces * i).read(piece.data(), std::ssize(piece))) {
      throw InputError(fmt::format("cannot read {}: {}.", in_quotes(path),
                                   file.eof() ? "it ends early" : std::strerror(errno)));
    }
    (i % one_in == one_in - 1 ? sample.held_out : sample.training).push_back(std::move(piece));
  }
  return sample;
}

int value_of(char byte) { return static_cast<unsigned char>(byte); }

/// How often each byte occurs, alone and after each other byte.
class Frequencies {
 public:
  explicit Frequencies(const std::vector<std::string>& pieces) {
    // Integers, since a run of equal bytes waits for each addition.
    std::vector<std::uint32_t> counts(pairs_.size());
    for (const std::string& piece : pieces) {
      for (std::size_t i = 1; i < piece.size(); ++i)
        ++counts[value_of(piece[i - 1]) * byte_values + value_of(piece[i])];
    }
    for (std::size_t pair = 0; pair < counts.size(); ++pair) {
      pairs_[pair] = counts[pair];
      singles_[pair % byte_values] += counts[pair];
      total_ += counts[pair];
    }
  }

  /// A byte that was never seen counts as seen once in a hundred such samples.
  [[nodiscard]] double of(int byte) const {
    return (singles_[byte] + 0.01) / (total_ + 0.01 * byte_values);
  }
  /// Smoothed towards of(), so that on random bytes it is no worse.
  [[nodiscard]] double after(int before, int byte) const {
    return (pairs_[before * byte_values + byte] + 16 * of(byte)) / (singles_[before] + 16);
  }
  [[nodiscard]] double entropy() const {
    double sum = 0;
    for (int byte = 0; byte < byte_values; ++byte)
      sum -= singles_[byte] / total_ * std::log(of(byte));
    return sum;
  }

 private:
  std::vector<double> singles_ = std::vector<double>(byte_values);
  std::vector<double> pairs_ = std::vector<double>(std::size_t{byte_values} * byte_values);
  double total_ = 0;
};

class TextTask final : public Task {
 public:
  TextTask(const Simulation& s, const std::string& path)
      : arch_(s.model.arch()),
        sequences_(s.batch),
        length_(s.sequence_length),
        window_(arch_ == Arch::encdec ? 2 * length_ : length_ + 1),
        sample_(sample_text(path, std::max(least_text_bytes, 20 * window_))) {
    if (arch_ == Arch::encoder && length_ < 2)
      throw InputError("an encoder fills in a byte from its neighbours. Give --seq 2 or more.");
    const Frequencies frequencies(sample_.training);
    TextFacts facts{sample_.file_bytes,
                    std::ssize(sample_.training) * std::ssize(sample_.training.front()),
                    fingerprint()};
    double scored = 0;
    for (std::int64_t i = 0; i * sequences_ * length_ < held_out_tokens; ++i) {
      held_out.push_back(draw(sample_.held_out, 0, i, [&](int before, int byte) {
        facts.frequency_loss -= std::log(frequencies.of(byte));
        facts.pair_loss -= std::log(frequencies.after(before, byte));
        ++scored;
      }));
    }
    facts.frequency_loss /= scored;
    facts.pair_loss /= scored;
    facts.entropy = frequencies.entropy();
    text = facts;
  }

  [[nodiscard]] Batch batch(std::uint64_t key, std::int64_t step) const override {
    return draw(sample_.training, key, step, [](int, int) {});
  }

 private:
  /// FNV-1a.
  [[nodiscard]] std::string fingerprint() const {
    std::uint64_t hash = 0xCBF29CE484222325;
    for (const auto* pieces : {&sample_.training, &sample_.held_out}) {
      for (const std::string& piece : *pieces) {
        for (const char byte : piece)
          hash = (hash ^ static_cast<std::uint64_t>(value_of(byte))) * 0x100000001B3;
      }
    }
    return fmt::format("{:016x}", hash);
  }

  /// BERT's recipe: of the scored bytes, a tenth stay, and a tenth become another of the text's.
  template <class Below>
  void mask(std::vector<int>& input, std::vector<int>& answers, const std::string& piece,
            Below below) const {
    std::vector<std::int64_t> places(length_);
    std::iota(places.begin(), places.end(), 0);
    const auto scored =
        static_cast<std::int64_t>(std::ceil(masked_share * static_cast<double>(length_)));
    for (std::int64_t i = 0; i < scored; ++i) {
      std::swap(places[i], places[i + below(length_ - i)]);
      const std::int64_t lot = below(10);
      if (lot > 0)
        input[places[i]] = lot > 1 ? byte_values : value_of(piece[below(std::ssize(piece))]);
    }
    for (std::int64_t i = scored; i < length_; ++i) answers[places[i]] = Batch::unscored;
  }

  /// `on_scored` gets each scored byte, after the one before it.
  template <class Visit>
  [[nodiscard]] Batch draw(const std::vector<std::string>& pieces, std::uint64_t key,
                           std::int64_t step, Visit on_scored) const {
    Batch batch;
    std::int64_t draws = 0;
    const auto below = [&](std::int64_t count) {
      return philox::uniform_index(key, static_cast<std::uint32_t>(step), draws++, count);
    };
    std::vector<int> bytes(window_);
    for (std::int64_t sequence = 0; sequence < sequences_; ++sequence) {
      const std::string& piece = pieces[below(std::ssize(pieces))];
      const auto start = piece.begin() + below(std::ssize(piece) - window_ + 1);
      std::transform(start, start + window_, bytes.begin(), value_of);
      const auto own = bytes.end() - length_;
      std::vector<int> answers(own, bytes.end());
      std::vector<int> input =
          arch_ == Arch::encoder ? answers : std::vector<int>(own - 1, bytes.end() - 1);
      if (arch_ == Arch::encdec) {
        input.front() = byte_values;
        batch.inputs[Side::encoder].insert(batch.inputs[Side::encoder].end(), bytes.begin(), own);
      } else if (arch_ == Arch::encoder) {
        mask(input, answers, piece, below);
      }
      for (std::int64_t i = 0; i < length_; ++i) {
        if (answers[i] != Batch::unscored) on_scored(own[i - 1], own[i]);
      }
      std::vector<int>& last = batch.inputs[arch_ == Arch::encoder ? Side::encoder : Side::decoder];
      last.insert(last.end(), input.begin(), input.end());
      batch.answers.insert(batch.answers.end(), answers.begin(), answers.end());
    }
    return batch;
  }

  Arch arch_;
  std::int64_t sequences_;
  std::int64_t length_;
  /// The bytes behind one sequence. The last stack is scored on the last `length_` of them.
  std::int64_t window_;
  TextSample sample_;
};

}  // namespace

std::unique_ptr<Task> reversal_task(const Simulation& simulation) {
  return std::make_unique<ReversalTask>(simulation);
}

std::unique_ptr<Task> task_of(const TrainingSettings& s) {
  return s.text ? std::make_unique<TextTask>(s.simulation, *s.text) : reversal_task(s.simulation);
}

}  // namespace deepnorm
