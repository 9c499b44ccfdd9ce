/// \file
/// A model's state, which outlives its plans: every weight, gradient, optimizer slot, module buffer and
/// constant. Each has its home in the pool's arena, where it is called resident, on the host or on the disk.
/// Every method expects idle lanes and leaves them idle.
#pragma once

#include "ir/Carry.h"
#include "ir/ChunkLayout.h"
#include "runtime/device/DiskQueue.h"
#include "runtime/state/HostHome.h"
#include "runtime/state/MemoryPool.h"
#include "runtime/state/StateTensor.h"

#include <ATen/core/Tensor.h>
#include <llvm/ADT/ArrayRef.h>
#include <set>

namespace memopt {
class Ranks;
} // namespace memopt

namespace memopt::runtime {

class Store {
public:
  /// `pool` must outlive the store. With `ranks`, it holds only this rank's shard of each chunk.
  Store(MemoryPool &pool, std::shared_ptr<Ranks> ranks) : pool(pool), group(std::move(ranks)) {}

  static bool holds(ir::Role role);

  MemoryPool &pool;

  /// The copies of weights that the last run has left in the arena. The store drops those that it outdates or
  /// overwrites itself, and so must any other user of the arena.
  ir::CarryOffsets carried;

  Ranks *ranks() const { return group.get(); }

  /// Replaces the arena; residents move to the host.
  void resizeArena(Bytes size);

  /// Registers a parameter or module buffer, copying nothing yet.
  void add(StateTensor tensor);
  /// The store keeps a constant, whose name follows from its contents, at least while a result of this lives.
  /// Its home is always on the host. A plan in which it is resident copies it in for itself.
  std::shared_ptr<void> addConstant(StateTensor constant);
  void dropUnusedConstants();
  /// Changes how a parameter is stored, keeping its first value. Only before the layout is set.
  void redescribe(const StateTensor &parameter);
  /// Forgets all tensors, their data and the layout.
  void clear();

  /// Parameters that share memory move to chunks of their own.
  void setLayout(ir::ChunkLayout layout);
  const ir::ChunkLayout &layout() const { return chunks; }

  /// Sets the layout's `tablesAtHome` to those of `tables` that are a chunk of their own, and not on the
  /// disk.
  void readAtHome(const std::set<std::string> &tables);

  /// Gives each trained parameter more state slots, which are zeros. The new state has its home on the host.
  void addSlots(int slotCount);

  /// Host memory that the registered state needs beyond what `plan` itself keeps there.
  Bytes hostBytesBeside(const ir::Graph &plan) const;

  /// Gives state of about that size, if there is so much, its home on the disk, and measures the disk. Frozen
  /// weights that can stay in their own files come first. Other frozen weights and then optimizer state go to
  /// `folder`, unless that is empty. No executor may exist. Returns whether any moved.
  bool moveToDisk(Bytes size, const std::string &folder, Machine &machine, bool frozenOnly);
  bool canMoveToDisk(const std::string &folder, bool frozenOnly) const;
  /// The frozen parameters that are stored as their files have them.
  std::set<std::string> readableFromFiles() const;
  bool isOnDisk(const ir::Buffer &buffer) const;
  Bytes diskBytes() const;

  /// Queues a copy of a buffer that is on the disk. Only these two may be called while the lanes are busy.
  void copyWithDisk(Lane lane, Direction direction, const ir::Buffer &buffer, std::byte *onDevice);
  /// Throws `Failure` if such a copy has failed, or a file has changed.
  void requireSoundDisk();
  /// Comes before anything changes such a buffer. Throws `Failure` if it has no folder to move to.
  void prepareDiskWrite(const ir::Buffer &buffer);

  /// Constants aside, makes exactly the resident ones of `buffers` resident, and gives all other state its
  /// home on the host or the disk. The other frozen weights among them are compressed there, where that
  /// gains.
  void arrange(llvm::ArrayRef<ir::Buffer> buffers);
  std::vector<ir::Buffer> residents() const;
  /// The arena is free from here on.
  Bytes residentsEnd() const;
  /// By name, the parameters and module buffers that kernels can reach: in the arena, or in pinned memory.
  /// The address of one that is compressed is null.
  std::map<std::string, std::byte *> addressesOnDevice() const;

  struct Place {
    Memory data;              ///< Null if it is on the disk.
    bool isReachable = false; ///< By kernels.
  };
  /// Of a parameter's plain values, in the arena or as `hostCopy` has them.
  Place placeOf(const std::string &parameter);

  /// Lets `arrange` compress frozen weights, if on `machine` expanding them takes less time than that saves.
  void allowCompression(const Machine &machine);
  /// By name, the chunks that `arrange` would try that on, and about how much smaller each would become.
  std::map<std::string, Bytes> expectedSavings() const;
  std::vector<compression::Layout> compressedLayouts() const;

  /// The home of a buffer that is neither resident nor on the disk, for a reader that can expand it. It lasts
  /// as long as the layout, and shows each change of form. Null if the buffer is never compressed.
  const HostHome *compressibleHome(const ir::Buffer &buffer);

  /// Forgets every gradient buffer, so that they can come back in another width.
  void dropGradients() {
    std::erase_if(entries, [](const auto &entry) { return entry.first.first == ir::Role::Gradient; });
  }

  /// Adds a buffer, unless it is there. `initialise` fills its zeroed memory when it first gets a home.
  void declare(ir::Buffer buffer, std::function<void(std::byte *)> initialise);

  /// The home of a buffer that is not resident. One on the disk moves to the host. It is plain from here on.
  Memory hostCopy(const ir::Buffer &buffer);

  /// Calls `use` with host memory that holds a buffer's data, wherever its home is. With `writes`, what `use`
  /// leaves there becomes its data. If the store is sharded, all ranks must
  /// call this, and `use` sees a buffer of `layout().wholes`, or the module buffer of rank 0.
  void access(ir::Role role, const std::string &name, bool writes, llvm::function_ref<void(std::byte *)> use);

  const StateTensor &tensor(ir::Role role, const std::string &name) const { return tensors.at({role, name}); }

  /// The host memory that writes to these parameters would take, for buffers that have no home yet.
  Bytes bytesToTouch(const std::set<std::string> &names) const;

  /// Whether its buffer has had no home yet, so that it still has its first value.
  bool isUntouched(const StateTensor &tensor) const;

  /// Host copies of the parameters and module buffers, by name, in their original types or else in `dtype`.
  /// A quantized weight comes as its bytes. `isWanted` may leave some out, and `onCopy` sees each as it is
  /// made. A 16-bit weight that is read in a wider type has its master's digits. With `consume`, each chunk's
  /// state is freed as it is read, and the store is of no further use.
  std::map<std::string, at::Tensor> read(bool consume, bool onlyRank0, std::optional<c10::ScalarType> dtype,
                                         llvm::function_ref<bool(const StateTensor &)> isWanted = nullptr,
                                         llvm::function_ref<void(const at::Tensor &)> onCopy = nullptr);

  /// The same for one tensor.
  at::Tensor read(ir::Role role, const std::string &name, std::optional<c10::ScalarType> dtype);

  /// Host copies of those parameters' gradients, as `zeroGradient` lays them out. They must have some.
  std::map<std::string, at::Tensor> readGradients(const std::set<std::string> &names);

  /// Gives a parameter or module buffer a new value of its shape. A parameter's state slots stay.
  void write(ir::Role role, const std::string &name, const at::Tensor &value);

private:
  struct Entry {
    ir::Buffer buffer;                           ///< Resident if the data is in the arena.
    HostHome host;                               ///< Set if the data is on the host.
    std::function<void(std::byte *)> initialise; ///< Set until it has data anywhere.
    DiskHome disk;        ///< If the buffer is `onDisk`. While it is resident, only the arena is current.
    bool streams = false; ///< A plan fetches it from the host, so each new value is compressed if it can be.
    bool staysPlain = false; ///< Something has the address of its plain data, or has had.
  };
  using Key = std::pair<ir::Role, std::string>;

  Entry &entryFor(const ir::Buffer &buffer);
  void writeWeights(const ir::Chunk &chunk, std::byte *weights) const;
  void writeMasters(const ir::Chunk &chunk, size_t slice, std::byte *state) const;
  void load(const Entry &entry, std::byte *to);
  void moveToHost(Entry &entry);
  void leaveDevice(Entry &entry);
  Bytes expectedSaving(const ir::Chunk &chunk) const;
  void compressStreamed(llvm::ArrayRef<ir::Buffer> buffers);
  void storeCompressed(Entry &entry, const Memory &plain);
  std::optional<DiskHome> homeInOwnFiles(const ir::Chunk &chunk) const;
  bool isInFiles(const Entry &entry, const DiskHome &home);
  DiskHome reserveOnDisk(Bytes size);
  void readFromDisk(const Entry &entry, std::byte *to);
  void writeToDisk(const Entry &entry, const std::byte *from);
  void moveToDevice(Entry &entry, Bytes offset);
  void shiftResidents(const std::map<const Entry *, Bytes> &wanted);
  Memory contents(const Entry &entry);
  void readChunk(const ir::Chunk &chunk, bool wantsMasters, std::map<std::string, at::Tensor> &values,
                 llvm::function_ref<bool(const ir::ChunkMember &)> isWanted);
  at::Tensor readModuleBuffer(const StateTensor &buffer);
  void transfer(Direction direction, const Entry &entry, std::byte *host);

  std::shared_ptr<Ranks> group;
  Memory staging;
  Bytes stagingBytes;
  ir::ChunkLayout chunks;
  std::map<Key, StateTensor> tensors;
  std::map<std::string, ir::SharedRange> sharedRanges;
  std::map<Key, Entry> entries;
  std::map<std::string, std::shared_ptr<void>> constantUsers;
  bool compresses = false;
  std::map<std::string, Bytes> savings; ///< By name, the chunks that suit compression.
  std::string offloadFolder;
  std::shared_ptr<checkpoint::DataFile> offloadFile;
  std::set<std::shared_ptr<checkpoint::DataFile>> weightFiles; ///< Those that are homes.
  Bytes ringBytes;
  std::unique_ptr<DiskQueue> diskQueue;
};

} // namespace memopt::runtime
